"""Max pooling over unevenly spaced windows, and its inverse."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ir.checks import BAD_INDEX, checked_index, require
from torch_xlaplugin._lowering.ops._common import Out, numpy_for


def _window_maxima(x: Array, members: list[Any]) -> tuple[Array, Array]:
    """`members` has, for each pooled axis, a (planes or 1, windows, taps) array of indices."""
    rank = len(members)
    places = jnp.zeros((), jnp.int32)
    for axis, (extent, member) in enumerate(zip(x.shape[-rank:], members, strict=True)):
        others = [1 + d for d in range(2 * rank) if d % rank != axis]
        places = places * extent + jnp.expand_dims(member, others).astype(jnp.int32)
    count = math.prod(places.shape[1 : 1 + rank])
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    values = jnp.take_along_axis(planes, places.reshape(len(places), -1), 1, mode="clip")
    values = values.reshape(planes.shape[0], count, -1)
    places = places.reshape(len(places), count, -1)
    best = values.max(-1)
    # Eager keeps the first maximum, or the last NaN.
    first = jnp.where(values == best[..., None], places, planes.shape[1]).min(-1)
    last_nan = jnp.where(values != values, places, -1).max(-1)
    return jnp.where(last_nan < 0, best, values.sum(-1)), jnp.where(last_nan < 0, first, last_nan)


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Array, size: list[int], *, out: Any) -> list[Array]:
    members = []
    for extent, count in zip(x.shape[-len(size) :], size, strict=True):
        xp = numpy_for(extent, count)
        window = xp.arange(count)[None, :, None]
        start, stop = window * extent // count, -(-(window + 1) * extent // count)
        taps = (stop - start).max() if xp is np else extent // count + 2
        members.append(xp.minimum(start + xp.arange(taps), stop - 1))
    return [result.reshape(out[0].shape) for result in _window_maxima(x, members)]


@lowers(aten.fractional_max_pool2d, aten.fractional_max_pool3d, promote="widen")
def fractional_max_pool(
    x: Array, kernel: list[int], size: list[int], samples: Array, *, out: Any
) -> list[Array]:
    rank = len(size)
    samples = samples.reshape(-1, rank)[: math.prod(x.shape[:-rank])]
    # In two dimensions the first sample is for the width. In three it is for the depth.
    samples = samples[:, ::-1] if rank == 2 else samples
    members = []
    for axis, (extent, taps, count) in enumerate(zip(x.shape[-rank:], kernel, size, strict=True)):
        step = np.asarray((extent - taps) / max(count - 1, 1), x.dtype)
        sample, window = samples[:, axis, None], jnp.arange(count)
        start = jnp.trunc((window.astype(x.dtype) + sample) * step) - jnp.trunc(sample * step)
        start = jnp.where(window == count - 1, extent - taps, start.astype(jnp.int32))
        require((start >= 0) & (start <= extent - taps), RuntimeError, "got a bad random sample")
        members.append(start[..., None] + jnp.arange(taps))
    return [result.reshape(out[0].shape) for result in _window_maxima(x, members)]


def _scatter(values: Array, where: Array, shape: tuple[int, ...], rank: int, how: str) -> Array:
    planes, area = math.prod(shape[:-rank]), math.prod(shape[-rank:])
    result = jnp.zeros((planes, area), values.dtype)
    if values.size:
        where = checked_index(where, area, error=BAD_INDEX)
        places = jnp.arange(planes)[:, None], where.reshape(planes, -1)
        result = getattr(result.at[places], how)(values.reshape(planes, -1))
    return result.reshape(shape)


@lowers(aten.adaptive_max_pool2d_backward, promote="widen")
def adaptive_max_pool2d_backward(grad: Array, x: Array, where: Array) -> Array:
    return _scatter(grad, where, x.shape, 2, "add")


@lowers(aten.adaptive_max_pool3d_backward, promote="widen")
def adaptive_max_pool3d_backward(grad: Array, x: Array, where: Array) -> Array:
    return _scatter(grad, where, x.shape, 3, "add")


@lowers(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward, promote="widen")
def fractional_max_pool_backward(
    grad: Array, x: Array, kernel: list[int], size: list[int], where: Array
) -> Array:
    return _scatter(grad, where, x.shape, len(size), "add")


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(
    x: Array, where: Array, size: list[int], stride: Any = None, padding: Any = None, *, out: Out
) -> Array:
    return _scatter(x, where, out.shape, len(size), "set")
