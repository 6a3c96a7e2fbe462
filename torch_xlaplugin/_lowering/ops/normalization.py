"""Batch and layer normalisation, and their gradients."""

import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import (
    INFERENCES,
    Scalar,
    aten,
    decomposes,
    infers,
    lowers,
)
from torch_xlaplugin._lowering.ops._common import Maybe, along, moments, only_wanted, summed
from torch_xlaplugin._lowering.selection import replaceable

RUNNING = "running_mean", "running_var"
_BATCH_NORMS = aten.native_batch_norm, aten._native_batch_norm_legit.default


def _affine(x: Array, weight: Maybe, bias: Maybe) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _input_gradient(grad: Array, normal: Array, scale: Array, axes: tuple[int, ...]) -> Array:
    slope = (grad * normal).mean(axes, keepdims=True)
    return (grad - grad.mean(axes, keepdims=True) - normal * slope) * scale


def running_average(running: Maybe, new: Array, momentum: Any) -> Maybe:
    return None if running is None else momentum * new.ravel() + (1 - momentum) * running


def _per_channel(x: Array, *vectors: Maybe) -> list[Any]:
    return [None if vector is None else along(vector, 1, x.ndim) for vector in vectors]


def _given(*parameters: Maybe) -> list[Array]:
    return [parameter for parameter in parameters if parameter is not None]


@replaceable
def normalize_layer(
    x: Array, *parameters: Array, rank: int, eps: float, scales: bool
) -> list[Array]:
    """Normalises the last `rank` axes. `parameters` has the weight if it `scales`, and any bias."""
    weight = parameters[0] if scales else None
    bias = parameters[-1] if len(parameters) > scales else None
    mean, variance = moments(x, tuple(range(x.ndim - rank, x.ndim)))
    scale = lax.rsqrt(variance + eps)
    return [_affine((x - mean) * scale, weight, bias), mean, scale]


@replaceable
def normalize_layer_backward(
    grad: Array, x: Array, mean: Array, scale: Array, weight: Maybe = None, *, rank: int
) -> list[Array]:
    dims, first = tuple(range(x.ndim)), x.ndim - rank
    normal = (x - mean) * scale
    d_input = _input_gradient(_affine(grad, weight, None), normal, scale, dims[first:])
    return [d_input, *(summed(each, axes=dims[:first]) for each in (grad * normal, grad))]


@lowers(aten.native_layer_norm, promote="widen")
def layer_norm(x: Array, shape: list[int], weight: Maybe, bias: Maybe, eps: float) -> Any:
    parameters, scales = _given(weight, bias), weight is not None
    return normalize_layer(x, *parameters, rank=len(shape), eps=eps, scales=scales)


@lowers(aten.native_layer_norm_backward, promote="widen")
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: list[int],
    mean: Array,
    scale: Array,
    weight: Maybe,
    bias: Maybe,
    wanted: list[bool],
) -> list[Maybe]:
    gradients = normalize_layer_backward(grad, x, mean, scale, *_given(weight), rank=len(shape))
    return only_wanted(wanted, *gradients)


@lowers(*_BATCH_NORMS, promote="widen", writes=RUNNING)
def batch_norm(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> tuple[Any, ...]:
    weight, bias, mean, variance = _per_channel(x, weight, bias, running_mean, running_var)
    if not training:
        scale = _affine(lax.rsqrt(variance + eps), weight, None)
        nothing = jnp.zeros(0, x.dtype)
        return _affine(x - mean, scale, bias), nothing, nothing, None, None

    mean, variance = moments(x, (0, *range(2, x.ndim)))
    scale = lax.rsqrt(variance + eps)
    count = x.size // x.shape[1]
    # One multiply-add per element, as in ATen. It also spares XLA from storing x - mean.
    slope = _affine(scale, weight, None)
    y = x * slope + _affine(-mean, slope, bias)
    unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
    running_mean = running_average(running_mean, mean, momentum)
    return y, mean, scale, running_mean, running_average(running_var, unbiased, momentum)


@lowers(aten.native_batch_norm_backward, promote="widen")
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Maybe,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    scale: Array,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> list[Maybe]:
    if not training:
        mean, scale = running_mean, lax.rsqrt(running_var + eps)
    axes = 0, *range(2, x.ndim)
    d_weight, d_bias = (grad * (x - along(mean, 1, x.ndim))).sum(axes) * scale, grad.sum(axes)
    weight, mean, scale, dot, total = _per_channel(x, weight, mean, scale, d_weight, d_bias)
    if training:
        count = x.size // x.shape[1]
        grad = grad - total / count - (x - mean) * (scale * dot / count)
    return only_wanted(wanted, grad * _affine(scale, weight, None), d_weight, d_bias)


def statistics_dtype(x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.dtype:
    """A half-precision input may come with float32 parameters, and then has float32 statistics."""
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None} or {x.dtype}
    torch._check(dtypes == {x.dtype} or (dtypes == {torch.float32} and x.dtype.itemsize == 2))
    torch._check(x.is_floating_point())
    return dtypes.pop()


@infers(*_BATCH_NORMS)
def _(x: torch.Tensor, *rest: Any) -> Any:
    *parameters, training, _, _ = rest
    torch._check(all(p is None or p.numel() == x.shape[1] for p in parameters))
    torch._check(training or None not in parameters[2:])
    dtype = statistics_dtype(x, *parameters)
    statistics = x.new_empty(x.shape[1] if training else 0, dtype=dtype)
    return torch.empty_like(x), statistics, statistics


# What torch.compile makes of an inference batch norm.
@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_for_inference(*arguments: Any) -> Any:
    return aten.native_batch_norm.default(*arguments[:5], False, *arguments[5:])


@infers(aten._native_batch_norm_legit_no_training.default)
def _(*arguments: Any) -> Any:
    return INFERENCES[aten.native_batch_norm.default](*arguments[:5], False, *arguments[5:])


@infers(aten.native_batch_norm_backward)
def _(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, *rest: Any) -> Any:
    per_channel = (x if weight is None else weight).new_empty(x.shape[1])
    return torch.empty_like(x), per_channel, per_channel


@infers(aten.native_layer_norm)
def _(x: torch.Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    outer = x.ndim - len(shape)
    torch._check(bool(shape) and list(x.shape[outer:]) == shape)
    torch._check(all(p is None or list(p.shape) == shape for p in (weight, bias)))
    dtype = statistics_dtype(x, weight, bias)
    statistics = x.new_empty([*x.shape[:outer], *[1] * len(shape)], dtype=dtype)
    return x.new_empty(x.shape), statistics, statistics


@infers(aten.native_layer_norm_backward)
def _(
    grad: torch.Tensor, x: torch.Tensor, shape: list[int], mean: Any, scale: Any, *rest: Any
) -> Any:
    return x.new_empty(x.shape), *((x if p is None else p).new_empty(shape) for p in rest[:2])
