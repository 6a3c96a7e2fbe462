"""Resizing. Each axis is resized alone, by a sparse matrix that the shapes determine.

The gradient applies the transposed matrix in the same way, so neither direction scatters. With
dynamic sizes, the program finds the matrix's entries, and the gradient does scatter.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ir.specs import NotLowerable
from torch_xlaplugin._lowering.ops._common import along, is_inexact, numpy_for
from torch_xlaplugin._lowering.ops.indexing import put, take

Ints = list[int]
Factor = float | None

_MAX_UNROLLED_TAPS = 8


@dataclass(frozen=True)
class Axis:
    extent: int
    count: int
    corners: bool
    factor: Factor
    real: Any  # Eager finds positions in this type, and its rounding decides which pixel is read.
    snaps: bool = False  # Whether eager ignores the factor where the size stays or doubles.

    @property
    def xp(self) -> Any:
        return numpy_for(self.extent, self.count)

    @property
    def step(self) -> Any:
        xp = self.xp
        extent, count = xp.asarray(self.extent, self.real), xp.asarray(self.count, self.real)
        if self.corners:
            return (extent - 1) / xp.maximum(count - 1, 1) * (count > 1)
        if not (self.factor and self.factor > 0):
            return extent / count
        is_snapped = self.snaps & ((count == extent) | (count == 2 * extent))
        return xp.where(is_snapped, extent / count, self.real(1 / self.factor))

    @property
    def outputs(self) -> np.ndarray:
        return self.xp.arange(self.count, dtype=self.real)[:, None]

    @property
    def sources(self) -> np.ndarray:
        return self.step * self.outputs if self.corners else self.step * (self.outputs + 0.5) - 0.5


# The indices that each output reads and their weights, both of shape (count, taps). An index of NaN
# is not read.
Taps = tuple[np.ndarray, np.ndarray]


def _nearest(axis: Axis, offset: float = 0) -> Taps:
    # Eager rounds to float32 here, even for float64.
    places = axis.xp.floor(((axis.outputs + offset) * axis.step).astype(np.float32))
    return places, axis.xp.ones_like(places)


def _linear(axis: Axis) -> Taps:
    xp = axis.xp
    is_copy = xp.asarray(axis.count) == xp.asarray(axis.extent)
    source = xp.where(is_copy, axis.outputs, xp.maximum(axis.sources, 0))
    first = xp.minimum(xp.floor(source), xp.asarray(axis.extent - 1, axis.real))
    fraction = xp.clip(source - first, 0, 1)
    places = xp.hstack([first, xp.where(is_copy, np.nan, first + 1)])
    return places, xp.hstack([1 - fraction, fraction])


def _keys_kernel(distance: np.ndarray, a: float) -> np.ndarray:
    x = np.abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _cubic(axis: Axis) -> Taps:
    first, offsets = np.minimum(np.floor(axis.sources), axis.extent - 1), np.arange(-1, 3)
    return first + offsets, _keys_kernel(np.clip(axis.sources - first, 0, 1) - offsets, -0.75)


def _antialiased(radius: int, kernel: Callable[[np.ndarray], np.ndarray], axis: Axis) -> Taps:
    if axis.count == axis.extent:
        return axis.outputs, np.ones_like(axis.outputs)
    widening, centre = max(axis.step, 1), axis.step * (axis.outputs + 0.5)
    start = np.maximum(np.trunc(centre - radius * widening + 0.5), 0)
    stop = np.minimum(np.trunc(centre + radius * widening + 0.5), axis.extent)
    places = start + np.arange(max((stop - start).max(), 1))
    weights = np.where(places < stop, kernel((places - centre + 0.5) / widening), 0)
    total = weights.sum(1, keepdims=True)
    return np.where(places < stop, places, np.nan), weights / np.where(total == 0, 1, total)


def _multiply(x: Array, axis: int, count: int, rows: Any, columns: Any, weights: Any) -> Array:
    """Applies, along `axis`, the matrix of `count` rows that has the given entries."""
    extent, plain = x.shape[axis], (weights == 1).all()
    ordered = np.arange(len(rows))
    if plain and count % extent == 0:
        repeats = count // extent
        if np.array_equal(rows, np.arange(count)) and np.array_equal(columns, ordered // repeats):
            return jnp.repeat(x, repeats, axis)
    if plain and extent % count == 0:
        merged = extent // count
        if np.array_equal(columns, np.arange(extent)) and np.array_equal(rows, ordered // merged):
            return x.reshape(*x.shape[:axis], count, merged, *x.shape[axis + 1 :]).sum(axis + 1)

    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    slots = ordered - np.searchsorted(rows, rows)
    shape = slots.max() + 1, count
    places, gains, used = np.zeros(shape, np.int32), np.zeros(shape, x.dtype), np.zeros(shape, bool)
    places[slots, rows], gains[slots, rows], used[slots, rows] = columns[order], weights[order], 1

    def term(tap: Any) -> Array:
        taken = jnp.take(x, places[tap].ravel(), axis, mode="clip")
        taken = taken if plain else taken * along(gains[tap], axis, x.ndim)
        # A weight of zero would let NaN and infinity through.
        return taken if used[tap].all() else jnp.where(along(used[tap], axis, x.ndim), taken, 0)

    if len(places) <= _MAX_UNROLLED_TAPS:
        return functools.reduce(jnp.add, map(term, range(len(places))))
    return term(slice(None)).reshape(*x.shape[:axis], *shape, *x.shape[axis + 1 :]).sum(axis)


def _multiply_dynamic(x: Array, dim: int, axis: Axis, taps: Taps, transposed: bool) -> Array:
    def term(places: Array, weights: Array) -> Array:
        is_read, gains = along(places == places, dim, x.ndim), along(weights, dim, x.ndim)
        where = *[slice(None)] * dim, jnp.clip(places, 0, axis.extent - 1).astype(jnp.int32)
        values = jnp.where(
            is_read, (x if transposed else take(x, where)) * gains.astype(x.dtype), 0
        )
        if not transposed:
            return values
        zeros = jnp.zeros((*x.shape[:dim], axis.extent, *x.shape[dim + 1 :]), x.dtype)
        return put(zeros, where, values, "add")

    return functools.reduce(jnp.add, map(term, *(jnp.unstack(part, axis=1) for part in taps)))


def _resize(x: Array, taps: Callable[[Axis], Taps], axes: list[Axis], transposed: bool) -> Array:
    for dim, axis in reversed(list(enumerate(axes, 2))):
        places, weights = taps(axis)
        if axis.xp is jnp:
            x = _multiply_dynamic(x, dim, axis, (places, weights), transposed)
            continue
        rows, slots = np.nonzero(~np.isnan(places))
        columns = np.clip(places[rows, slots], 0, axis.extent - 1).astype(np.int64)
        if transposed:
            x = _multiply(x, dim, axis.extent, columns, rows, weights[rows, slots])
        else:
            x = _multiply(x, dim, axis.count, rows, columns, weights[rows, slots])
    return x


def _axes(x: Array, shape: Sequence[int], size: Ints, corners: bool, *factors: Factor) -> Any:
    real = np.float64 if x.dtype == jnp.float64 else np.float32
    sizes = zip(shape[2:], size, factors, strict=False)
    return [Axis(extent, count, corners, factor, real) for extent, count, factor in sizes]


def _register_nearest(name: str, exact: bool) -> None:
    taps = functools.partial(_nearest, offset=0.5 * exact)

    def snapped(axes: list[Axis]) -> list[Axis]:
        """Most of eager's kernels ignore the factor where a size stays or doubles."""
        return [replace(axis, snaps=not exact) for axis in axes]

    @lowers(*(getattr(aten, f"{name}{rank}d").default for rank in (1, 2, 3)))
    def forward(x: Array, size: Ints, a: Factor, b: Factor = None, c: Factor = None) -> Array:
        axes = _axes(x, x.shape, size, False, a, b, c)
        # The CPU's kernel for one dimension and for large outputs always uses the factor.
        axes = snapped(axes) if len(size) > 1 and sum(size) <= 128 else axes
        return _resize(x, taps, axes, False)

    @lowers(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)), promote="widen")
    def backward(
        grad: Array, size: Ints, shape: Ints, a: Factor, b: Factor = None, c: Factor = None
    ) -> Array:
        return _resize(grad, taps, snapped(_axes(grad, shape, size, False, a, b, c)), True)


def _register_smooth(name: str, taps: Callable[[Axis], Taps]) -> None:
    @lowers(getattr(aten, name).default, promote="widen")
    def forward(
        x: Array, size: Ints, corners: bool, a: Factor, b: Factor = None, c: Factor = None
    ) -> Array:
        if not is_inexact(x):
            raise NotLowerable("Eager resizes bytes in fixed point")
        return _resize(x, taps, _axes(x, x.shape, size, corners, a, b, c), False)

    @lowers(getattr(aten, f"{name}_backward"), promote="widen")
    def backward(
        grad: Array,
        size: Ints,
        shape: Ints,
        corners: bool,
        a: Factor,
        b: Factor = None,
        c: Factor = None,
    ) -> Array:
        return _resize(grad, taps, _axes(grad, shape, size, corners, a, b, c), True)


_register_nearest("upsample_nearest", exact=False)
_register_nearest("_upsample_nearest_exact", exact=True)

_SMOOTH: dict[str, Callable[[Axis], Taps]] = {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, 1, lambda x: (1 - abs(x)).clip(0)),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, 2, lambda x: _keys_kernel(x, -0.5)),
    "_upsample_lanczos2d_aa": functools.partial(
        _antialiased, 3, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)
    ),
}
for _name, _taps in _SMOOTH.items():
    if hasattr(aten, _name):  # Older versions of torch have no Lanczos filter.
        _register_smooth(_name, _taps)
