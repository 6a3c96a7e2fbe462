"""Group and weight normalisation, and the operators of `SyncBatchNorm`."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, decomposes, infers, lowers
from torch_xlaplugin._lowering.ops._common import Maybe, along, moments, only_wanted
from torch_xlaplugin._lowering.ops.normalization import RUNNING, running_average, statistics_dtype


def _all_but(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(d for d in range(x.ndim) if d != axis % x.ndim)


@lowers(aten.native_group_norm, promote="widen")
def group_norm(
    x: Array, weight: Maybe, bias: Maybe, n: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Array, ...]:
    grouped = x.reshape(n, groups, channels // groups, area)
    mean, variance = moments(grouped, (2, 3))
    scale = lax.rsqrt(variance + eps)
    y = (grouped - mean) * (scale if weight is None else scale * weight.reshape(groups, -1, 1))
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return y.reshape(x.shape), mean, scale


@lowers(aten.native_group_norm_backward, promote="widen")
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Maybe,
    n: int,
    channels: int,
    area: int,
    groups: int,
    wanted: list[bool],
) -> list[Maybe]:
    shape = n, groups, channels // groups, area
    grad, scale = grad.reshape(shape), scale.reshape(n, groups, 1, 1)
    normal = (x.reshape(shape) - mean.reshape(scale.shape)) * scale
    gain = 1 if weight is None else weight.reshape(groups, -1, 1)
    # All three gradients come from these two sums over each plane.
    total, moment = grad.sum(3, keepdims=True), (grad * normal).sum(3, keepdims=True)
    shift, slope = ((part * gain).mean(2, keepdims=True) / area for part in (total, moment))
    d_input = ((grad * gain - shift - normal * slope) * scale).reshape(x.shape)
    return only_wanted(wanted, d_input, moment.sum(0).ravel(), total.sum(0).ravel())


@infers(aten.native_group_norm)
def _(
    x: torch.Tensor, weight: Any, bias: Any, n: int, c: int, area: int, groups: int, _: Any
) -> Any:
    torch._check(x.numel() == n * c * area and c % groups == 0)
    torch._check(all(p is None or p.shape == (c,) for p in (weight, bias)))
    statistics = x.new_empty(n, groups, dtype=statistics_dtype(x, weight, bias))
    return torch.empty_like(x), statistics, statistics


@infers(aten.native_group_norm_backward)
def _(grad: Any, x: torch.Tensor, mean: Any, scale: Any, weight: Any, n: int, *rest: Any) -> Any:
    per_channel = (mean if weight is None else weight).new_empty(rest[0])
    return torch.empty_like(x), per_channel, per_channel


@lowers(aten._weight_norm_interface, promote="widen")
def weight_norm(v: Array, g: Array, dim: int) -> tuple[Array, Array]:
    norm = lax.sqrt(jnp.square(v).sum(_all_but(v, dim), keepdims=True))
    return v * (g.reshape(norm.shape) / norm), norm


@lowers(aten._weight_norm_interface_backward, promote="widen")
def weight_norm_backward(grad: Array, v: Array, g: Array, norm: Array, dim: int) -> Any:
    dot = (grad * v).sum(_all_but(v, dim), keepdims=True)
    g, norm = g.reshape(dot.shape), norm.reshape(dot.shape)
    return g / norm * (grad - v * (dot / (norm * norm))), dot / norm


@infers(aten._weight_norm_interface_backward)
def _(grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, *rest: Any) -> Any:
    return torch.empty_like(v), torch.empty_like(g)


@decomposes(aten._batch_norm_with_update.default)
def batch_norm_with_update(x: torch.Tensor, *rest: Any) -> Any:
    *parameters, momentum, eps = rest
    results = aten.native_batch_norm(x, *parameters, True, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


@infers(aten._batch_norm_with_update.default)
def _(x: torch.Tensor, weight: Any, bias: Any, means: torch.Tensor, *rest: Any) -> Any:
    statistics = means.new_empty(x.shape[1])
    return torch.empty_like(x), statistics, statistics, x.new_empty(0, dtype=torch.uint8)


def _channel_moments(x: Array) -> tuple[Array, Array]:
    mean, variance = moments(x, _all_but(x, 1))
    return mean.ravel(), variance.ravel()


@lowers(aten.batch_norm_update_stats, promote="widen", writes=RUNNING)
def update_stats(x: Array, means: Maybe, variances: Maybe, momentum: Scalar) -> Any:
    (mean, variance), count = _channel_moments(x), x.size // x.shape[1]
    unbiased = variance * count / (count - 1)
    means = running_average(means, mean, momentum)
    return mean, variance, means, running_average(variances, unbiased, momentum)


@lowers(aten.batch_norm_stats, promote="widen")
def stats(x: Array, eps: float) -> tuple[Array, Array]:
    mean, variance = _channel_moments(x)
    return mean, lax.rsqrt(variance + eps)


@lowers(aten.batch_norm_gather_stats_with_counts, promote="widen", writes=RUNNING)
def gather_stats(
    x: Array,
    mean: Array,
    scale: Array,
    means: Maybe,
    variances: Maybe,
    momentum: Scalar,
    eps: float,
    counts: Array,
) -> Any:
    counts = counts.astype(mean.dtype).reshape(-1, 1)
    count = counts.sum()
    # A replica with an empty batch has no statistics.
    centre = jnp.where(counts > 0, mean * counts, 0).sum(0) / count
    spread = 1 / jnp.square(scale) - eps + jnp.square(mean - centre)
    squares = jnp.where(counts > 0, spread * counts, 0).sum(0)
    means = running_average(means, centre, momentum)
    variances = running_average(variances, squares / (count - 1), momentum)
    return centre, lax.rsqrt(squares / count + eps), means, variances


@lowers(aten.batch_norm_elemt, promote="widen")
def normalize(x: Array, weight: Maybe, bias: Maybe, mean: Array, scale: Array, eps: float) -> Array:
    y = (x - along(mean, 1, x.ndim)) * along(scale if weight is None else scale * weight, 1, x.ndim)
    return y if bias is None else y + along(bias, 1, x.ndim)


@lowers(aten.batch_norm_backward_reduce, promote="widen")
def backward_sums(
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Maybe,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> list[Maybe]:
    axes = _all_but(x, 1)
    total, moment = grad.sum(axes), (grad * (x - along(mean, 1, x.ndim))).sum(axes)
    return only_wanted([input_g, input_g, weight_g, bias_g], total, moment, moment * scale, total)


@lowers(aten.batch_norm_backward_elemt, promote="widen")
def backward_input(
    grad: Array,
    x: Array,
    mean: Array,
    scale: Array,
    weight: Maybe,
    total: Array,
    moment: Array,
    counts: Array,
) -> Array:
    count, gain = counts.sum().astype(x.dtype), scale if weight is None else scale * weight
    vectors = mean, total / count, moment * scale * scale / count, gain
    mean, shift, slope, gain = (along(vector, 1, x.ndim) for vector in vectors)
    return (grad - shift - (x - mean) * slope) * gain


@infers(aten.batch_norm_stats, aten.batch_norm_gather_stats_with_counts)
def _(x: torch.Tensor, *rest: Any) -> Any:
    return [x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))] * 2


@infers(aten.batch_norm_update_stats)
def _(x: torch.Tensor, means: torch.Tensor | None, *rest: Any) -> Any:
    return [(x if means is None else means).new_empty(x.shape[1])] * 2


@infers(aten.batch_norm_elemt, aten.batch_norm_backward_elemt)
def _(x: torch.Tensor, *rest: Any) -> Any:
    return torch.empty_like(x)


@infers(aten.batch_norm_backward_reduce)
def _(grad: Any, x: Any, mean: torch.Tensor, scale: Any, weight: Any, *rest: Any) -> Any:
    parameter = torch.empty_like(mean if weight is None else weight)
    return mean, mean, parameter, parameter
