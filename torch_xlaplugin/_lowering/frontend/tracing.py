"""Lowers a function of torch calls by recording it, once, on placeholder tensors.

Decompositions, compiled regions and the bodies of loops all go through the recorder itself, so
their views, in-place writes and type promotion mean what they mean everywhere else.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend.inference import layouts_of
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.call import Body, Results, Values, Write, derived_seed
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph, Node
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.specs import (
    JAX_DTYPES,
    Argument,
    Arguments,
    Layout,
    Number,
    Operand,
    Returned,
    cast,
    leaves,
    map_leaves,
)
from torch_xlaplugin._lowering.passes import pipeline


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The calls in the block are recorded apart from the step, and never run."""
    _C.begin_tracing()
    try:
        yield
    finally:
        _C.end_tracing()


def placeholder(like: torch.Tensor, index: int) -> torch.Tensor:
    made = Layout.of(like).empty("xla")
    _C.set_placeholder(made, index)
    return made


def named_checks(nodes: Iterable[Node]) -> list[checks.Check]:
    """The checks of `nodes`, with each message prefixed by the operator that makes the check."""
    return [
        check._replace(message=f"{node.call.name} {check.message}")
        if not check.message.startswith("aten::")
        else check
        for node in nodes
        for check in node.call.checks
    ]


class Traced:
    """The graph of a traced function."""

    def __init__(self, launch: _C.Launch, graph: RecordedGraph) -> None:
        self.graph, self.scalars = graph, graph.constants(launch.scalars)
        sources = {~index: source for index, source in enumerate(launch.inputs())}
        # Maps the index of a placeholder to its value in the graph.
        self.values = {s: value for value, s in sources.items() if isinstance(s, int)}
        self.constants = {value: s for value, s in sources.items() if not isinstance(s, int)}

    def emit(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        known: Mapping[int, Array],
        seed: Array,
        variables: Mapping[int, Array],
    ) -> Emitted:
        """Emits some of the nodes. `variables` replaces scalars, by their index."""
        scalars = [variables.get(index, number) for index, number in enumerate(self.scalars)]
        for index in self.graph.seeds:
            scalars[index] = derived_seed(seed, index)
        constants = {value: jnp.asarray(array) for value, array in self.constants.items()}
        return pipeline.emit(Graph(nodes, outputs, scalars), {**constants, **known})


def trace(
    function: Callable[[list[Any]], list[Any]],
    arguments: Arguments,
    written: Sequence[Operand] = (),
    layouts: list[Returned] | None = None,
    name_checks: bool = False,
) -> Body:
    """`function` takes a list like `arguments`, changes those in `written`, and gives a list.

    `layouts` overrides those of its results. With `name_checks`, the message of each check starts
    with the operator that makes it, for a function that is no operator itself.
    """
    sources: list[Operand | Number] = []
    tensors: dict[Operand | Number, torch.Tensor] = {}

    def stand_in(item: Argument) -> Any:
        if isinstance(item, Number) and (item.index is None or item.dtype is None):
            return item.value if item.dtype is None else item.example
        if not isinstance(item, Operand | Number):
            return item
        like = item.empty("meta") if isinstance(item, Operand) else item.example
        tensors[item] = placeholder(like, len(sources))
        sources.append(item)
        return tensors[item]

    with tracing():
        results = function(map_leaves(stand_in, arguments))
        outputs = [item for item in leaves(results) if isinstance(item, torch.Tensor)]
        outputs += [tensors[operand] for operand in written]
        launch = _C.graph_of([output.to("xla") for output in outputs])

    returns = layouts_of(results)
    if layouts is not None:
        pairs = zip(returns, layouts, strict=True)
        returns = [theirs if ours is not None and theirs else ours for ours, theirs in pairs]
    writes = [Write(operand.index, operand) for operand in written]
    traced = Traced(launch, graph := RecordedGraph(launch))
    found = named_checks(graph.nodes) if name_checks else [check for _, check in graph.checks]

    def body(values: Values) -> Results:
        def value_of(item: Operand | Number) -> Any:
            if isinstance(item, Operand):
                return values.operands[item.index]
            assert item.index is not None and item.dtype is not None
            return cast(values.scalars[item.index], JAX_DTYPES[item.dtype])

        known = {value: value_of(sources[index]) for index, value in traced.values.items()}
        arrays, failures = traced.emit(graph.nodes, graph.outputs, known, values.seed, {})
        checks.forward_all(found, failures)
        return Results(returns, writes, arrays)

    return body
