"""Convolution on CPU, where XLA's own kernel takes from 2 to 30 times as long as ATen's."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering.frontend.registry import aten
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops._common import expand
from torch_xlaplugin._lowering.ops.convolution import Window, convolve, convolve_backward
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.platforms.cpu.matmul import matmul_by_aten
from torch_xlaplugin._lowering.selection import replaces

_OWN = torch.ops.xlaplugin

# The most weights per input channel for the depthwise kernel. With more, a matmul is faster.
_MAX_TAPS = 1024

Shape = tuple[int, ...]


def _output_shape(x: Array, weight: Array, window: Window) -> Shape:
    rank = x.ndim - 2
    stride, padding, dilation = (np.array(expand(values, rank)) for values in window[:3])
    reach = dilation * (np.array(weight.shape[2:]) - 1) + 1
    if window.transposed:
        extra = expand(window.output_padding, rank)
        sizes = (np.array(x.shape[2:]) - 1) * stride - 2 * padding + reach + extra
        return x.shape[0], weight.shape[1] * window.groups, *sizes.tolist()
    sizes = (x.shape[2:] + 2 * padding - reach) // stride + 1
    return x.shape[0], weight.shape[0], *sizes.tolist()


def _suits_aten(*operands: Array, **_: Any) -> bool:
    """The last two operands are the input and the weight, both forward and backward."""
    x, weight = operands[-2:]
    return x.size > 0 and weight.size > 0 and jnp.issubdtype(x.dtype, jnp.floating)


def _is_depthwise(*operands: Array, window: Window, **_: Any) -> bool:
    x, weight = operands[-2:]
    is_light = weight.shape[0] == window.groups or weight.size <= _MAX_TAPS * window.groups
    is_planar = x.ndim <= 4 and widened(x.dtype) == jnp.float32 and not window.transposed
    return _suits_aten(x, weight) and weight.shape[1] == 1 and is_light and is_planar


def _call_depthwise(
    op: Any, window: Window, like: Any, split: int | None, *operands: tuple[Array, int | None]
) -> Array:
    """Calls csrc/cpu/depthwise.cpp, to which a sequence is a plane of one row."""
    rank = len(like.shape) - 2
    pairs = zip(window[:3], (1, 0, 1), strict=True)
    settings = [n for values, flat in pairs for n in [flat] * (2 - rank) + expand(values, rank)]

    def planar(shape: Shape) -> Shape:
        return *shape[:2], *[1] * (2 - rank), *shape[2:]

    arguments = [kernels.operand(x.reshape(planar(x.shape)), dim) for x, dim in operands]
    results = {0: kernels.result(ShapeDtypeStruct(planar(like.shape), like.dtype), split)}
    (y,) = kernels.call_aten(op.default, [*arguments, settings], results, len(operands[0][0]))
    return cast(y.reshape(like.shape), like.dtype)


@replaces(convolve, "cpu", "depthwise_convolution", when=_is_depthwise)
def _depthwise(x: Array, weight: Array, *, window: Window, **_: Any) -> Array:
    like = ShapeDtypeStruct(_output_shape(x, weight, window), x.dtype)
    return _call_depthwise(_OWN.depthwise, window, like, 0, (x, 0), (weight, None))


@replaces(convolve_backward, "cpu", "depthwise_convolution", when=_is_depthwise)
def _depthwise_backward(grad: Array, x: Array, weight: Array, *, window: Window, **_: Any) -> Any:
    d_x = _call_depthwise(_OWN.depthwise_input_grad, window, x, 0, (grad, 0), (weight, None))
    operands = (grad, 0), (x, 0), (weight, None)
    return [d_x, _call_depthwise(_OWN.depthwise_weight_grad, window, weight, None, *operands)]


def _suits_matmul(*operands: Array, window: Window, **_: Any) -> bool:
    """With fewer positions than output channels, the weight is larger than the unfolded input."""
    x, weight = operands[-2:]
    batch, channels, *counts = _output_shape(x, weight, window)
    is_plain = window.groups == 1 and not window.transposed and math.prod(weight.shape[2:]) <= 27
    return _suits_aten(x, weight) and is_plain and batch * math.prod(counts) <= channels


def _taps(weight: Array, window: Window, counts: Sequence[int]) -> Iterator[list[slice]]:
    """For each tap of the window, the slices of the padded input that it reads."""
    stride, _, dilation = (expand(values, len(counts)) for values in window[:3])
    for tap in itertools.product(*map(range, weight.shape[2:])):
        spans = zip(tap, dilation, stride, counts, strict=True)
        yield [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in spans]


def _columns(x: Array, weight: Array, window: Window, counts: Sequence[int]) -> Array:
    """im2col, as (channels * taps, positions * batch). With the batch last, copies are long."""
    edges = [(p, p) for p in expand(window.padding, len(counts))]
    padded = jnp.pad(jnp.moveaxis(x, 0, -1), [(0, 0), *edges, (0, 0)])
    taps = [padded[:, *tap] for tap in _taps(weight, window, counts)]
    return jnp.stack(taps, 1).reshape(math.prod(weight.shape[1:]), -1)


@replaces(convolve, "cpu", "convolution_by_matmul", when=_suits_matmul)
def _by_matmul(x: Array, weight: Array, *, window: Window, **_: Any) -> Array:
    """One matmul with the weight as it is stored. oneDNN would reorder the weight at every call."""
    batch, channels, *counts = _output_shape(x, weight, window)
    y = matmul_by_aten(weight.reshape(channels, -1), _columns(x, weight, window, counts))
    return cast(jnp.moveaxis(y.reshape(channels, *counts, batch), -1, 0), x.dtype)


@replaces(convolve_backward, "cpu", "convolution_by_matmul", when=_suits_matmul)
def _by_matmul_backward(grad: Array, x: Array, weight: Array, *, window: Window, **_: Any) -> Any:
    counts, padding = grad.shape[2:], expand(window.padding, x.ndim - 2)
    flat = jnp.moveaxis(grad, 0, -1).reshape(weight.shape[0], -1)
    d_weight = matmul_by_aten(flat, _columns(x, weight, window, counts).T, (False, True))
    columns = matmul_by_aten(weight.reshape(len(flat), -1).T, flat, (True, False))
    columns = columns.reshape(x.shape[1], -1, *counts, x.shape[0])

    def scattered(index: int, tap: list[slice]) -> Array:
        spans = zip(tap, padding, x.shape[2:], strict=True)
        edges = [(s.start - p, size + p - s.stop, s.step - 1) for s, p, size in spans]
        zero = np.zeros((), columns.dtype)
        return lax.pad(columns[:, index], zero, [(0, 0, 0), *edges, (0, 0, 0)])

    d_x = sum(itertools.starmap(scattered, enumerate(_taps(weight, window, counts))))
    return [cast(jnp.moveaxis(d_x, -1, 0), x.dtype), cast(d_weight.reshape(weight.shape), x.dtype)]


def _splits_batch(x: Array, window: Window) -> bool:
    """Threads share out the batch if there is enough of it, and otherwise the channels."""
    return x.shape[0] >= threads.count() or window.groups > 1 or window.transposed


@replaces(convolve, "cpu", "aten_convolution", when=_suits_aten)
def _by_aten(x: Array, weight: Array, *, window: Window, **_: Any) -> Array:
    like = ShapeDtypeStruct(_output_shape(x, weight, window), x.dtype)
    x_dim, weight_dim, y_dim = (0, None, 0) if _splits_batch(x, window) else (None, 0, 1)
    operands = kernels.mm_operand(x, x_dim), kernels.mm_operand(weight, weight_dim)
    arguments, results = [*operands, None, *window], {0: kernels.mm_result(like, y_dim)}
    (y,) = kernels.call_aten(aten.convolution.default, arguments, results, like.shape[y_dim])
    return cast(y, x.dtype)


@replaces(convolve_backward, "cpu", "aten_convolution", when=_suits_aten)
def _by_aten_backward(grad: Array, x: Array, weight: Array, *, window: Window, **_: Any) -> Any:
    # One call for each gradient, so that XLA can drop one that is unused.
    def gradient(position: int, *splits: int | None) -> Array:
        splits = (0, 0, None) if _splits_batch(x, window) else splits
        operands = list(map(kernels.mm_operand, (grad, x, weight), splits))
        slices = min(o.array.shape[o.split] for o in operands if o.split is not None)
        arguments = [*operands, None, *window, [i == position for i in range(3)]]
        results = {position: kernels.mm_result((x, weight)[position], splits[position + 1])}
        op = aten.convolution_backward.default
        return cast(kernels.call_aten(op, arguments, results, slices)[0], x.dtype)

    return [gradient(0, None, 1, 1), gradient(1, 1, None, 0)]
