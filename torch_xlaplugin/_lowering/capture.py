"""Lowers a function of torch calls by recording it, once, on placeholder tensors.

This is how decompositions become lowerings. They go through the recorder itself, so their views,
in-place writes and type promotion mean what they mean everywhere else.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import checks
from torch_xlaplugin._lowering.call import Body, Results, Values, Write
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._lowering.inference import layouts_of
from torch_xlaplugin._lowering.specs import (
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


def capture(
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

    def placeholder(item: Argument) -> Any:
        if isinstance(item, Number) and (item.index is None or item.dtype is None):
            return item.value if item.dtype is None else item.example
        if not isinstance(item, Operand | Number):
            return item
        like = item.empty("meta") if isinstance(item, Operand) else item.example
        tensors[item] = Layout.of(like).empty("xla")
        _C.set_placeholder(tensors[item], len(sources))
        sources.append(item)
        return tensors[item]

    _C.begin_capture()
    try:
        results = function(map_leaves(placeholder, arguments))
        outputs = [item for item in leaves(results) if isinstance(item, torch.Tensor)]
        outputs += [tensors[operand] for operand in written]
        launch = _C.captured([output.to("xla") for output in outputs])
    finally:
        _C.end_capture()

    returns = layouts_of(results)
    if layouts is not None:
        pairs = zip(returns, layouts, strict=True)
        returns = [theirs if ours is not None and theirs else ours for ours, theirs in pairs]
    writes = [Write(operand.index, operand) for operand in written]
    graph, inputs = Graph(launch), launch.inputs()
    constants = graph.constants(launch.scalars)

    def body(values: Values) -> Results:
        def value_of(source: Any) -> Any:
            if not isinstance(source, int):
                return jnp.asarray(source)
            item = sources[source]
            if isinstance(item, Operand):
                return values.operands[item.index]
            assert item.index is not None and item.dtype is not None
            return cast(values.scalars[item.index], JAX_DTYPES[item.dtype])

        scalars: list[Array | np.generic] = [*constants]
        for index in graph.seeds:
            scalars[index] = values.derived_seed(index)
        arrays, failures = graph.emit([value_of(source) for source in inputs], scalars)
        for (node, check), failed in zip(graph.checks, failures, strict=True):
            name = graph.nodes[node].call.name
            if name_checks and not check.message.startswith("aten::"):
                check = check._replace(message=f"{name} {check.message}")
            checks.forward(check, failed)
        return Results(returns, writes, arrays)

    return body
