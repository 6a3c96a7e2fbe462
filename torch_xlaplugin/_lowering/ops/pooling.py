"""Max and average pooling."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ops._common import (
    expand,
    input_gradient,
    is_inexact,
    lowest,
    numpy_for,
)
from torch_xlaplugin._lowering.selection import replaceable

Ints = list[int]

# Up to this many, the taps of a window are separate slices that fuse into one elementwise loop.
_MAX_UNROLLED_TAPS = 32


class Windows:
    """Sliding windows over the last dimensions of `shape`, giving the shape `pooled`."""

    def __init__(
        self, rank: int, shape: Any, pooled: Any, size: Ints, stride: Ints, padding: Ints, gap: Ints
    ) -> None:
        self.rank, self.lead = rank, len(shape) - rank
        self.extent, self.count = tuple(shape[-rank:]), tuple(pooled[-rank:])
        self.size, self.stride = expand(size, rank), expand(stride or size, rank)
        self.low, self.gap = expand(padding, rank), expand(gap, rank)
        self.np = numpy_for(*self.extent)
        spans = zip(self.count, self.stride, self.size, self.gap, strict=True)
        reach = [(count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in spans]
        # Negative where the last window stops short; beyond the padding with ceil_mode.
        self.high = [r - low - n for r, low, n in zip(reach, self.low, self.extent, strict=True)]

    def pad(self, x: Array, fill: Any) -> Array:
        edges = [(low, high, 0) for low, high in zip(self.low, self.high, strict=True)]
        return lax.pad(x, np.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - self.rank) + edges)

    def taps(self) -> Iterator[Ints]:
        """Offsets into a window, in the order in which eager visits them."""
        offsets = (range(0, n * gap, gap) for n, gap in zip(self.size, self.gap, strict=True))
        return map(list, itertools.product(*offsets))

    def at(self, padded: Array, tap: Ints) -> Array:
        lead = padded.shape[: -self.rank]
        stop = [t + (n - 1) * s + 1 for t, n, s in zip(tap, self.count, self.stride, strict=True)]
        return lax.slice(
            padded, [0] * len(lead) + tap, [*lead, *stop], [1] * len(lead) + self.stride
        )

    def offset(self, place: Any) -> Any:
        """The index in the flattened plane of the element with these coordinates."""
        flat = 0
        for coordinate, extent in zip(place, self.extent, strict=True):
            flat = flat * extent + coordinate
        return self.np.asarray(flat, np.int32)

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """For each window, the offsets of its first tap and of its first one inside the input."""
        spans = zip(self.count, self.stride, self.low, strict=True)
        starts = self.np.ix_(*(self.np.arange(n) * stride - low for n, stride, low in spans))
        inside = [self.np.where(s < 0, s % gap, s) for s, gap in zip(starts, self.gap, strict=True)]
        return self.offset(starts), self.offset(inside)

    def reduce(self, operands: Any, initial: Any, combine: Any) -> Any:
        size, stride, gap = ([1] * self.lead + x for x in (self.size, self.stride, self.gap))
        return lax.reduce_window(operands, initial, combine, size, stride, "VALID", None, gap)


def _max_with_index(best: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, Array]:
    """Picks the (value, index) pair with the first maximum or the last NaN, and never padding."""
    (a, i), (b, j) = best, new
    better = jnp.where(b != b, (a == a) | (j > i), (b > a) | ((b == a) & (j < i)))
    wins = (j >= 0) & (better | (i < 0))
    return jnp.where(wins, b, a), jnp.where(wins, j, i)


def _register_max_pool(rank: int, forward: Any, backward: Any) -> None:
    @lowers(forward)
    def max_pool(
        x: Array, size: Ints, stride: Ints, padding: Ints, gap: Ints, ceil: bool, *, out: Any
    ) -> tuple[Array, Array]:
        windows = Windows(rank, x.shape, out[0].shape, size, stride, padding, gap)
        padded = windows.pad(x, lowest(x.dtype))
        if math.prod(windows.size) > _MAX_UNROLLED_TAPS:
            plane = lax.iota(jnp.int32, math.prod(windows.extent)).reshape(windows.extent)
            places = jnp.broadcast_to(windows.pad(plane, -1), padded.shape)
            return windows.reduce(
                (padded, places), (lowest(x.dtype), np.int32(-1)), _max_with_index
            )
        taps = [(windows.at(padded, tap), windows.offset(tap)) for tap in windows.taps()]
        best = functools.reduce(lax.max, (value for value, _ in taps))
        offset = jnp.zeros(best.shape, jnp.int32)
        for value, step in reversed(taps):
            offset = jnp.where(value == best, step, offset)
        for value, step in taps if is_inexact(x) else ():
            offset = jnp.where(value != value, step, offset)
        corner, first_inside = windows.corners()
        # Padding ties only with the lowest value, which the first real element then has too.
        return best, jnp.where(best == lowest(x.dtype), first_inside, corner + offset)

    @lowers(backward, promote="widen")
    def max_pool_backward(
        grad: Array,
        x: Array,
        size: Ints,
        stride: Ints,
        padding: Ints,
        gap: Ints,
        ceil: bool,
        where: Array,
    ) -> Array:
        window = size, stride, padding, gap
        return max_pool_gradient(grad, x, where, rank=rank, window=window, ceil=ceil)


@replaceable
def max_pool_gradient(
    grad: Array, x: Array, where: Array, *, rank: int, window: tuple[Ints, ...], ceil: bool
) -> Array:
    windows = Windows(rank, x.shape, grad.shape, *window)
    if windows.size == windows.stride and set(windows.gap) == {1}:
        return _spread_over_tiles(windows, grad, where.astype(jnp.int32))
    planes = math.prod(x.shape[:-rank])
    flat = jnp.zeros((planes, math.prod(windows.extent)), grad.dtype)
    places = jnp.arange(planes)[:, None], where.reshape(planes, -1)
    return flat.at[places].add(grad.reshape(planes, -1), mode="drop").reshape(x.shape)


def _spread_over_tiles(windows: Windows, grad: Array, where: Array) -> Array:
    """Windows that do not overlap need no scatter: each element lies in at most one."""

    def tiled(pooled: Array) -> Array:
        for axis, size in enumerate(windows.size, windows.lead):
            pooled = jnp.repeat(pooled, size, axis)
        edges = [(-low, -high, 0) for low, high in zip(windows.low, windows.high, strict=True)]
        return lax.pad(pooled, np.zeros((), pooled.dtype), [(0, 0, 0)] * windows.lead + edges)

    plane = lax.iota(jnp.int32, math.prod(windows.extent)).reshape(windows.extent)
    return jnp.where(tiled(where) == plane, tiled(grad), 0)


def _average(windows: Windows, x: Array, count_padding: bool, divisor: int | None) -> Array:
    sums = windows.reduce(windows.pad(x, 0), np.zeros((), x.dtype), lax.add)
    xp, counts = windows.np, np.ones(())
    for extent, count, size, stride, low in zip(
        windows.extent, windows.count, windows.size, windows.stride, windows.low, strict=True
    ):
        start, margin = xp.arange(count) * stride - low, low if count_padding else 0
        covered = xp.minimum(start + size, extent + margin) - xp.maximum(start, -margin)
        counts = counts[..., None] * covered
    divisors = jnp.broadcast_to(xp.asarray(divisor or counts, x.dtype), sums.shape)
    return sums / divisors if is_inexact(x) else lax.div(sums, divisors)


def _register_avg_pool(rank: int, forward: Any, backward: Any) -> None:
    @lowers(forward, promote="widen")
    def avg_pool(
        x: Array,
        size: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None,
        *,
        out: ShapeDtypeStruct,
    ) -> Array:
        windows = Windows(rank, x.shape, out.shape, size, stride, padding, [1])
        return _average(windows, x, count_padding, divisor)

    @lowers(backward, promote="widen")
    def avg_pool_backward(
        grad: Array,
        x: Array,
        size: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Array:
        windows = Windows(rank, x.shape, grad.shape, size, stride, padding, [1])
        return input_gradient(lambda x: _average(windows, x, count_padding, divisor), x, grad)


def _adaptive_weights(extent: int, count: int, dtype: Any) -> np.ndarray:
    """An (extent, count) matrix whose columns average the windows of an adaptive pool."""
    xp = numpy_for(extent, count)
    window, place = xp.arange(count), xp.arange(extent)[:, None]
    inside = (place >= window * extent // count) & (place < -(-(window + 1) * extent // count))
    return (inside / inside.sum(0)).astype(dtype)


def _adaptive_average(x: Array, counts: Any) -> Array:
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        extent = x.shape[axis]
        if extent % count == 0:
            x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).mean(axis + 1)
            continue
        # A matmul with zero weights would spread NaN and infinity to other windows.
        weights = _adaptive_weights(extent, count, x.dtype)
        terms = jnp.moveaxis(x, axis, -1)[..., None] * weights
        x = jnp.moveaxis(jnp.where(weights > 0, terms, 0).sum(-2), -1, axis)
    return x


def _register_adaptive_avg_pool(rank: int, forward: Any, backward: Any) -> None:
    @lowers(forward, promote="widen")
    def adaptive_avg_pool(x: Array, size: Ints, *, out: ShapeDtypeStruct) -> Array:
        return _adaptive_average(x, out.shape[-rank:])

    @lowers(backward, promote="widen")
    def adaptive_avg_pool_backward(grad: Array, x: Array) -> Array:
        return input_gradient(lambda x: _adaptive_average(x, grad.shape[-rank:]), x, grad)


for _rank in (2, 3):
    for _register, _name in (
        (_register_max_pool, f"max_pool{_rank}d_with_indices"),
        (_register_avg_pool, f"avg_pool{_rank}d"),
        (_register_adaptive_avg_pool, f"_adaptive_avg_pool{_rank}d"),
    ):
        _register(_rank, getattr(aten, _name), getattr(aten, f"{_name}_backward"))
