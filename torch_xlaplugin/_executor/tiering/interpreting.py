"""Python's part in interpreted runs: statistics, events, and operators that need a program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from torch_xlaplugin._base import call_sites, events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import programs
from torch_xlaplugin._executor.tiering import policy

log_listeners: list[Callable[[_C.OpLog], object]] = []


def note(log: _C.OpLog, why: str) -> None:
    """Publishes the event of a segment whose calls were dispatched eagerly."""
    if events.listeners:
        values: dict[str, Any] = {"operators": log.all.calls - log.recorded, "why": why}
        stack: call_sites.Stack = ()
        if why is policy.NEW and (rare := log.first_rare()):
            values["new"] = f"{rare[0]} of {', '.join(map(str, rare[1])) or 'no tensor'}"
            stack = (call_sites.decode(rare[2]).line,)
        for listener in log_listeners:
            listener(log)
        # The calls were spread over the segment, so this span only has their total length.
        begun = events.now() - log.spent_ns + log.waited_ns
        events.emit(events.Kind.INTERPRET, begun, values=values, stack=stack)


def run(launch: _C.Launch, why: str) -> bool:
    """Gives false, with nothing changed, if a node has failed."""
    begun = events.now()
    if not launch.interpret():
        return False
    spent = events.now() - begun
    statistics.sample("ExecuteTime", spent)
    statistics.count("ExecuteComputation")
    statistics.count("InterpretedRun")
    if events.listeners:
        events.emit(events.Kind.INTERPRET, begun, values={"operators": len(launch), "why": why})
    return True


def run_alone(launch: _C.Launch, cache: programs.ProgramCache) -> list[np.ndarray] | None:
    """The outputs of a graph of one node, or None if it fails."""
    try:
        program, executable = cache.find(launch, launch.scalars, None)
        with jax.enable_x64(True):
            results = executable(*launch.inputs(), *program.pack(launch.scalars))
        *outputs, status = (np.asarray(x, order="C") for x in jax.block_until_ready(results))
    except (programs.RefusedError, RuntimeError):
        return None
    return None if status.any() else outputs
