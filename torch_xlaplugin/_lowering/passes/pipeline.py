"""The passes in order, and the emission of the resulting graph as JAX calls."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
from jax import Array

from torch_xlaplugin._base import settings
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph
from torch_xlaplugin._lowering.ir.printing import graph_text
from torch_xlaplugin._lowering.passes import loops
from torch_xlaplugin._lowering.passes.checkpoint_barriers import insert_checkpoint_barriers
from torch_xlaplugin._lowering.passes.long_chains import store_long_chains
from torch_xlaplugin._lowering.passes.manual_sharding import isolate_manual_sharding
from torch_xlaplugin._lowering.passes.partial_writes import stop_partial_writes
from torch_xlaplugin._lowering.passes.recomputation import recompute_to_fit
from torch_xlaplugin._lowering.passes.repeated_views import merge_repeated_views
from torch_xlaplugin._lowering.passes.rounding_guards import guard_rounding
from torch_xlaplugin._lowering.passes.tiny_constants import hide_tiny_constants
from torch_xlaplugin._lowering.selection import replaceable

Pass = Callable[[Graph], Graph]


def roll_loops(graph: Graph) -> Graph:
    """A loop's body is a graph too, and goes through all the passes."""
    return loops.roll(graph, emit)


PASSES: tuple[Pass, ...] = (
    recompute_to_fit,
    hide_tiny_constants,
    merge_repeated_views,
    insert_checkpoint_barriers,  # Finds equal calls, so it precedes the passes that wrap calls.
    isolate_manual_sharding,
    stop_partial_writes,
    roll_loops,  # Nodes that earlier passes have made are unique, so they stay out of loops.
    store_long_chains,
    guard_rounding,
)

_dump_numbers = itertools.count()


def disabled() -> frozenset[str]:
    return settings.names("XLA_DISABLE_PASSES", "pass", frozenset(p.__name__ for p in PASSES))


def _run_passes(graph: Graph, passes: Sequence[Pass]) -> Graph:
    stages, off = {"input": graph}, disabled()
    for each in passes:
        if each.__name__ not in off:
            graph = stages[each.__name__] = each(graph)
    if given := settings.text("XLA_DUMP_PASSES"):
        folder = Path(given, f"{os.getpid()}-{next(_dump_numbers):04}").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for index, (name, stage) in enumerate(stages.items()):
            (folder / f"{index:02}-{name}.txt").write_text(graph_text(stage))
    return graph


def emit(graph: Graph, known: Mapping[int, Array], passes: Sequence[Pass] = PASSES) -> Emitted:
    """`known` has the values that no node makes."""
    graph, values, failures = _run_passes(graph, passes), dict(known), []
    for node in graph.nodes:
        is_named = graph.numbered and node.number >= 0
        with jax.named_scope(f"node{node.number}") if is_named else contextlib.nullcontext():
            operands = [values[value] for value in node.operands]
            results, failed = node.call.emit(operands, graph.scalars[node.scalars])
        values |= zip(node.results, results, strict=True)
        failures += failed
    return [values[value] for value in graph.outputs], failures


@replaceable
def whole_program(*arrays: Array, step: Callable[..., Sequence[Array]]) -> Sequence[Array]:
    """Lets a platform rewrite all the JAX calls of a program."""
    return step(*arrays)


def as_inputs(arrays: Sequence[Array]) -> dict[int, Array]:
    return {~index: array for index, array in enumerate(arrays)}
