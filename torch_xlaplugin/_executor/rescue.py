"""Keeps the state that a failed step would have overwritten, as eager does by stopping early.

A program guards against its own checks: see `Restore` in _lowering/storage.py. This is for what it
cannot see, which is an input that an earlier run spoiled, and counts on the host.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.graph import Graph


class Undo(NamedTuple):
    checks: int  # It is due if one of the step's first so many checking nodes fails.
    action: Callable[[], None]


_pending: list[Undo] = []
in_optimizer = threading.local()  # It has an attribute while this thread is inside such a step.


def on_failure(action: Callable[[], None]) -> None:
    """`action` takes back a change on the host, if what has been recorded so far fails."""
    if _C.has_pending() and not _C.is_capturing_graph():
        _pending.append(Undo(_C.checks_so_far(), action))


def take_undos() -> list[Undo]:
    taken = _pending[:]
    del _pending[: len(taken)]
    return taken


def spared(graph: Graph, launch: _C.Launch, inputs: list[Any]) -> dict[int, Any]:
    """If a spoiled input would spoil any state, copies of all the state, since the run takes it."""
    if not (graph.donated and graph.spoilage.keeps_state and (errors := launch.input_errors())):
        return {}
    earlier = {output: inputs[i] for output, i in enumerate(graph.donated) if inputs[i] is not None}
    if earlier.keys().isdisjoint(output for output, _ in graph.spoilage.spread(errors, {})):
        return {}
    return {output: jnp.copy(x) if isinstance(x, jax.Array) else x for output, x in earlier.items()}
