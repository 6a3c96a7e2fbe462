"""Which outputs of a run raise an error when they are read."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.storage import Restore
from torch_xlaplugin._lowering.passes import partial_writes


def spread(
    graph: RecordedGraph, from_inputs: dict[int, Exception], from_nodes: dict[int, Exception]
) -> Iterable[tuple[int, Exception]]:
    """The outputs that depend on an input with no value or on a failed check, with the error."""
    errors = {~index: error for index, error in from_inputs.items()}
    stops, _ = partial_writes.stops(graph.nodes)
    for node in graph.nodes:
        operands = [*node.operands, *(flag for v in node.results for flag in stops.get(v, ()))]
        if isinstance(node.call, Restore):
            operands = [operands[1 if from_nodes and operands[0] in errors else 2]]
        inherited = (errors[value] for value in operands if value in errors)
        if (error := next(inherited, from_nodes.get(node.number))) is not None:
            # A collective's last result is its token, which bad data leaves intact.
            results = node.results[:-1] if node in graph.collectives else node.results
            errors |= dict.fromkeys(results, error)
    return [(index, errors[value]) for index, value in enumerate(graph.outputs) if value in errors]


def spared(graph: RecordedGraph, launch: _C.Launch, inputs: list[Any]) -> dict[int, Any]:
    """Copies all that the run overwrites, if a poisoned input would reach any of it.

    A run with collectives keeps nothing, since its rank would silently fall behind the others.
    """
    if not (graph.donated and not graph.collectives and (errors := launch.input_errors())):
        return {}
    earlier = {output: inputs[i] for output, i in enumerate(graph.donated) if inputs[i] is not None}
    if earlier.keys().isdisjoint(output for output, _ in spread(graph, errors, {})):
        return {}
    return {output: jnp.copy(x) if isinstance(x, jax.Array) else x for output, x in earlier.items()}
