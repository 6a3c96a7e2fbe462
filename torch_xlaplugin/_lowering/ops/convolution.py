"""Convolutions, plain and transposed, and their gradients."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch._prims_common import suggest_memory_format

from torch_xlaplugin._lowering.frontend.registry import Precision, aten, decomposes, infers, lowers
from torch_xlaplugin._lowering.ir.specs import NotLowerable, cast, widened
from torch_xlaplugin._lowering.ops._common import along, expand, only_wanted
from torch_xlaplugin._lowering.selection import replaceable


class Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


@replaceable
def convolve(x: Array, weight: Array, *, window: Window, precision: Precision) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotLowerable  # cuDNN has no integer convolution.
    rank, groups = x.ndim - 2, window.groups
    stride, padding, dilation = (expand(values, rank) for values in window[:3])
    edges, spread = [(p, p) for p in padding], [1] * rank
    if window.transposed:
        # The same as a plain convolution of the spread-out input with the mirrored kernel.
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = lax.rev(grouped.reshape(-1, *grouped.shape[2:]), range(2, x.ndim))
        extra = expand(window.output_padding, rank)
        spans = zip(dilation, weight.shape[2:], padding, extra, strict=True)
        edges = [(d * (k - 1) - p, d * (k - 1) - p + e) for d, k, p, e in spans]
        stride, spread = spread, stride
    return lax.conv_general_dilated(
        x, weight, stride, edges, spread, dilation, None, groups, precision=precision.conv
    )


@replaceable
def convolve_backward(
    grad: Array, x: Array, weight: Array, *, window: Window, precision: Precision
) -> list[Array]:
    portable = functools.partial(convolve.default, window=window, precision=precision)
    return list(jax.vjp(portable, x, weight)[1](grad))


# JAX cannot differentiate a strided convolution of a dynamic size.
convolve_backward.shapes = lambda grad, x, weight, **_: [x, weight]


@lowers(aten.convolution)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *,
    precision: Precision,
) -> Array:
    window = Window(stride, padding, dilation, transposed, output_padding, groups)
    y = convolve(x, weight, window=window, precision=precision)
    return y if bias is None else y + along(bias, 1, y.ndim)


@lowers(aten.convolution_backward)
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
    *,
    precision: Precision,
) -> list[Array | None]:
    window = Window(stride, padding, dilation, transposed, output_padding, groups)
    gradients = convolve_backward(grad, x, weight, window=window, precision=precision)
    gradients.append(cast(grad, widened(grad.dtype)).sum((0, *range(2, grad.ndim))))
    return only_wanted(wanted, *gradients)


@decomposes(aten._convolution.default)
def convolution_with_cudnn_flags(*arguments: Any) -> torch.Tensor:
    return aten.convolution.default(*arguments[:9])


def _memory_format(x: torch.Tensor, weight: torch.Tensor) -> torch.memory_format:
    """Meta drops channels_last, which eager keeps if either operand has it."""
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats else torch.contiguous_format


@infers(aten.convolution)
def _(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *window: Any) -> Any:
    y = aten.convolution.default(x, weight, bias, *window)
    channels = weight.shape[0] if window[3] else weight.shape[1] * window[5]
    torch._check(x.shape[1] == channels and x.dtype == weight.dtype)
    torch._check(bias is None or (bias.dtype == x.dtype and bias.shape == y.shape[1:2]))
    return torch.empty_like(y, memory_format=_memory_format(x, weight))


@infers(aten.convolution_backward)
def _(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    like = [torch.empty_like(t, memory_format=_memory_format(x, weight)) for t in (x, weight)]
    return *like, grad.new_empty(grad.shape[1])
