"""The rule for pooling, to which masked padding is like its own."""

from typing import Any

from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.dynamic.arithmetic import identity
from torch_xlaplugin._lowering.dynamic.buckets import Axis, extent_of
from torch_xlaplugin._lowering.dynamic.interpreter import bound, rule, shape_of
from torch_xlaplugin._lowering.dynamic.padded import Padded, Padder


def _edges(low: Any, result: Axis, stride: int, *spans: tuple[int, int]) -> tuple[int, int]:
    """The edges that give the result its extent. `spans` has the operand's and the window's."""
    length, window = ((count - 1) * dilation + 1 for count, dilation in spans)
    return int(low), (extent_of(result) - 1) * stride + window - length - int(low)


@rule("reduce_window reduce_window_sum reduce_window_max reduce_window_min")
def reduce_window(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    given, initial = eqn.params, []
    if eqn.primitive.name == "reduce_window":
        count = len(operands) // 2
        operands, initial = operands[:count], [x.array for x in operands[count:]]
    fills = initial or [identity(eqn.primitive.name[14:], operands[0].array.dtype)]
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    sizes, strides, spreads, gaps = (list(map(int, given[name])) for name in names)
    moving = [
        dim
        for dim, edges in enumerate(given["padding"])
        if edges != (0, 0) or (sizes[dim], strides[dim], spreads[dim]) != (1, 1, 1)
    ]
    operands = tuple(padder.aligned([padder.compact(x, moving) for x in operands]))
    axes, edges = list(operands[0].axes), list(given["padding"])
    for dim in moving:
        spans = (extent_of(axes[dim]), spreads[dim]), (sizes[dim], gaps[dim])
        axes[dim] = padder.bucket.compact(shape_of(eqn)[dim])
        edges[dim] = _edges(edges[dim][0], axes[dim], strides[dim], *spans)
    arrays = (padder.masked(x, moving, fill) for x, fill in zip(operands, fills, strict=True))
    results = bound(eqn, *arrays, *initial, padding=tuple(edges))
    return [Padded(each, tuple(axes)) for each in (results if initial else [results])]
