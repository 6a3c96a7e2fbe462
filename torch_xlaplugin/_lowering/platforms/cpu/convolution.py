"""Convolution on CPU, where XLA's own kernel takes from 2 to 30 times as long as ATen's.

The kernels take channels innermost. `transposes.py` keeps them so from one layer to the next.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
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
_LANES = 8  # As in csrc/cpu/lanes.h.
_INPUT, _WEIGHT, _OUTPUT = range(3)  # As in csrc/cpu/depthwise.cpp.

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


def _as_planes(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a sequence a plane of one row. ATen too has channels innermost only for planes."""

    def planar(*operands: Array, window: Window, **_: Any) -> Any:
        rank = operands[0].ndim - 2

        def whole(values: list[int], flat: int) -> list[int]:
            return [flat] * (rank == 1) + expand(values, rank)

        lists = *window[:3], window.output_padding
        stride, padding, dilation, extra = map(whole, lists, (1, 0, 1, 0))
        full = Window(stride, padding, dilation, window.transposed, extra, window.groups)
        if rank > 1:
            return lowering(*operands, full)
        return jax.tree.map(
            lambda y: y[:, :, 0], lowering(*(x[:, :, None] for x in operands), full)
        )

    return planar


def _contract(window: Window, tensors: Sequence[Any], role: int) -> Array:
    """Calls csrc/cpu/depthwise.cpp for the one of input, weight and output that has this role."""
    channels = tensors[_OUTPUT].shape[1]
    copies, more = channels // tensors[_INPUT].shape[1], -channels % _LANES
    stored = []
    for own, x in enumerate(tensors):
        axis, split, order = (0, None, (1, 2, 3, 0)) if own == _WEIGHT else (1, 0, (0, 2, 3, 1))
        if own == role:
            shape = [channels + more if i == axis else n for i, n in enumerate(x.shape)]
            result, last = kernels.result(ShapeDtypeStruct(shape, x.dtype), split, order), axis
            continue
        x = jnp.repeat(x, copies, 1) if own == _INPUT and copies > 1 else x
        x = jnp.pad(x, [(0, more * (i == axis)) for i in range(4)]) if more else x
        stored.append(kernels.operand(x, split, order))
    arguments = [*stored, [n for values in window[:3] for n in values], role]
    (y,) = kernels.call_aten(_OWN.depthwise.default, arguments, {0: result}, len(tensors[_INPUT]))
    y, like = lax.slice_in_dim(y, 0, channels, axis=last), tensors[role]
    if role == _INPUT and copies > 1:
        y = y.reshape(*like.shape[:2], copies, *like.shape[2:]).sum(2)
    return cast(y, like.dtype)


@replaces(convolve, "cpu", "depthwise_convolution", when=_is_depthwise)
@_as_planes
def _depthwise(x: Array, weight: Array, window: Window) -> Array:
    like = ShapeDtypeStruct(_output_shape(x, weight, window), x.dtype)
    return _contract(window, (x, weight, like), _OUTPUT)


@replaces(convolve_backward, "cpu", "depthwise_convolution", when=_is_depthwise)
@_as_planes
def _depthwise_backward(grad: Array, x: Array, weight: Array, window: Window) -> list[Array]:
    return [_contract(window, (x, weight, grad), role) for role in (_INPUT, _WEIGHT)]


def _is_pointwise(*operands: Array, window: Window, **_: Any) -> bool:
    x, weight = operands[-2:]
    is_plain = window.groups == 1 and not (window.transposed or any(window.padding))
    return _suits_aten(x, weight) and is_plain and {*weight.shape[2:], *window.stride} == {1}


def _rows(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1).reshape(-1, x.shape[1])


def _from_rows(rows: Array, like: Array) -> Array:
    return cast(jnp.moveaxis(rows.reshape(len(like), *like.shape[2:], -1), -1, 1), like.dtype)


@replaces(convolve, "cpu", "pointwise_convolution", when=_is_pointwise)
def _pointwise(x: Array, weight: Array, **_: Any) -> Array:
    return _from_rows(matmul_by_aten(_rows(x), _rows(weight).T, (False, True)), x)


@replaces(convolve_backward, "cpu", "pointwise_convolution", when=_is_pointwise)
def _pointwise_backward(grad: Array, x: Array, weight: Array, **_: Any) -> list[Array]:
    d_x = matmul_by_aten(_rows(grad), _rows(weight))
    d_weight = matmul_by_aten(_rows(grad).T, _rows(x), (True, False))
    return [_from_rows(d_x, x), _from_rows(d_weight, weight)]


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


def _operand(x: Array, split: int | None) -> kernels.Stored:
    return kernels.mm_operand(x, split, kernels.channels_last(x))


@replaces(convolve, "cpu", "aten_convolution", when=_suits_aten)
@_as_planes
def _by_aten(x: Array, weight: Array, window: Window) -> Array:
    like = ShapeDtypeStruct(_output_shape(x, weight, window), x.dtype)
    x_dim, weight_dim, y_dim = (0, None, 0) if _splits_batch(x, window) else (None, 0, 1)
    arguments = [_operand(x, x_dim), _operand(weight, weight_dim), None, *window]
    results = {0: kernels.mm_result(like, y_dim, kernels.channels_last(like))}
    (y,) = kernels.call_aten(aten.convolution.default, arguments, results, like.shape[y_dim])
    return cast(y, x.dtype)


@replaces(convolve_backward, "cpu", "aten_convolution", when=_suits_aten)
@_as_planes
def _by_aten_backward(grad: Array, x: Array, weight: Array, window: Window) -> list[Array]:
    # One call for each gradient, so that XLA can drop one that is unused.
    def gradient(role: int, *splits: int | None) -> Array:
        splits = (0, 0, None) if _splits_batch(x, window) else splits
        operands = list(map(_operand, (grad, x, weight), splits))
        slices = min(o.array.shape[o.split] for o in operands if o.split is not None)
        like = (x, weight)[role]
        results = {role: kernels.mm_result(like, splits[role + 1], kernels.channels_last(like))}
        arguments = [*operands, None, *window, [i == role for i in range(3)]]
        (y,) = kernels.call_aten(aten.convolution_backward.default, arguments, results, slices)
        return cast(y, x.dtype)

    return [gradient(_INPUT, None, 1, 1), gradient(_WEIGHT, 1, None, 0)]
