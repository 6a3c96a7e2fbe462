"""Rules for convolution and pooling, to which masked padding is like their own."""

from typing import Any

from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.dynamic.arithmetic import identity
from torch_xlaplugin._lowering.dynamic.buckets import Axis, extent_of
from torch_xlaplugin._lowering.dynamic.interpreter import bound, rule, shape_of
from torch_xlaplugin._lowering.dynamic.padded import NoRuleError, Padded, Padder


def _edges(low: Any, result: Axis, stride: int, *spans: tuple[int, int]) -> tuple[int, int]:
    """The edges that give the result its extent. `spans` has the operand's and the window's."""
    length, window = ((count - 1) * dilation + 1 for count, dilation in spans)
    return int(low), (extent_of(result) - 1) * stride + window - length - int(low)


@rule("conv_general_dilated")
def convolution(padder: Padder, eqn: JaxprEqn, x: Padded, kernel: Padded) -> Padded:
    given, shape = eqn.params, shape_of(eqn)
    (batch, inner, *space), (outer, summed, *taps), places = given["dimension_numbers"]
    is_grouped = given["feature_group_count"] != 1, given["batch_group_count"] != 1
    grouped = [x.shape[inner], x.shape[batch]]
    if outer in kernel.dynamic or any(
        is_so and not isinstance(size, int) for is_so, size in zip(is_grouped, grouped, strict=True)
    ):
        raise NoRuleError("A convolution's channels cannot be dynamic.")
    x, kernel = padder.compact(x, space), padder.compact(kernel, taps)
    if inner in x.dynamic:  # It is the batch, in the gradient of a weight.
        kernel = padder.laid_out(kernel, summed, x.axes[inner])
    axes = [x.axes[batch] if dim == places[0] and batch in x.dynamic else padder.bucket.compact(n)
            for dim, n in enumerate(shape)]  # fmt: skip
    edges = tuple(
        _edges(
            given["padding"][i][0],
            axes[places[2 + i]],
            given["window_strides"][i],
            (x.array.shape[space[i]], given["lhs_dilation"][i]),
            (kernel.array.shape[taps[i]], given["rhs_dilation"][i]),
        )
        for i in range(len(space))
    )
    operands = padder.masked(x, [inner, *space]), padder.masked(kernel, [summed, *taps])
    return Padded(bound(eqn, *operands, padding=edges), tuple(axes))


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
