"""Arrays with padding, which may hold anything, and the moves that all the rules are made of."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.dynamic.buckets import Axis, Bucket, Factor, extent_of, size_of
from torch_xlaplugin._lowering.ir.sizes import Size, settled, varies


class NoRuleError(Exception):
    """Nothing computes this operation on padded arrays."""


class Padded(NamedTuple):
    array: Any
    axes: tuple[Axis, ...]
    counts: bool = False  # Each element is its own index, as in a flat `iota`.

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def dynamic(self) -> list[int]:
        return [dim for dim, axis in enumerate(self.axes) if not is_static(axis)]

    def with_axis(self, dim: int, axis: Axis, array: Array) -> "Padded":
        return Padded(array, (*self.axes[:dim], axis, *self.axes[dim + 1 :]))


def static(size: int) -> Axis:
    return (Factor(size, size),)


def is_static(axis: Axis) -> bool:
    return len(axis) == 1 and not isinstance(axis[0].size, Size)


def plain(array: Any) -> Padded:
    return Padded(array, tuple(map(static, np.shape(array))))


def along(vector: Array, dim: int, rank: int) -> Array:
    return lax.reshape(vector, [len(vector) if d == dim else 1 for d in range(rank)])


def resized(array: Array, dim: int, low: int, extent: int) -> Array:
    """Moves the elements up by `low`, which may be negative, in an axis of a new extent."""
    edges = [(0, 0, 0)] * array.ndim
    if low < 0 or low + array.shape[dim] > extent:
        start = min(max(-low, 0), array.shape[dim])
        array = lax.slice_in_dim(
            array, start, max(min(array.shape[dim], extent - low), start), 1, dim
        )
        low = min(max(low, 0), extent)
    edges[dim] = low, extent - low - array.shape[dim], 0
    return lax.pad(array, np.zeros((), array.dtype), edges) if any(edges[dim]) else array


class Padder:
    """Works on padded arrays in a program that has the true sizes in the vector `sizes`."""

    def __init__(self, bucket: Bucket, sizes: Array) -> None:
        self.bucket, self._sizes = bucket, sizes
        self._values: dict[int, Array] = {}

    def value(self, size: Any, dtype: Any = np.int32) -> Any:
        """A size, or an index that is computed in the program, as a number."""
        if not isinstance(size, Size):
            return np.dtype(dtype).type(size) if isinstance(size, int) else size.astype(dtype)
        slot = self.bucket.slot(size)
        if slot not in self._values:
            self._values[slot] = lax.index_in_dim(self._sizes, slot, keepdims=False)
        return self._values[slot].astype(dtype)

    def _coordinates(self, axis: Axis) -> list[Array]:
        rest, found = lax.iota(np.int32, extent_of(axis)), []
        for factor in axis[:0:-1]:
            found.append(lax.rem(rest, np.int32(factor.extent)))
            rest = lax.div(rest, np.int32(factor.extent))
        return [rest, *found[::-1]]

    def indices(self, axis: Axis) -> Array:
        """The true index of each position along the axis."""
        index, *inner = self._coordinates(axis)
        for factor, coordinate in zip(axis[1:], inner, strict=True):
            index = index * self.value(factor.size) + coordinate
        return index

    def positions(self, axis: Axis, index: Array) -> Array:
        """Where the elements with these true indices lie."""
        position, unit = jnp.int32(0), 1
        for factor in axis[:0:-1]:
            size = self.value(factor.size)
            position, index = position + lax.rem(index, size) * unit, lax.div(index, size)
            unit *= factor.extent
        return position + index * unit if unit > 1 else index

    def flat_indices(self, axes: Sequence[Axis], dtype: Any) -> Array:
        """The index of each element in the flattened true array."""
        index = jnp.zeros((1,) * len(axes), dtype)
        for dim, axis in enumerate(axes):
            own = along(self.indices(axis).astype(dtype), dim, len(axes))
            index = index * self.value(size_of(axis), dtype) + own
        return index

    def is_real(self, axes: Sequence[Axis], dims: Sequence[int]) -> Array | None:
        """False in the padding of `dims`, in a shape that broadcasts. None if they have none."""
        tests = [
            along(coordinate < self.value(factor.size), dim, len(axes))
            for dim in dims
            if not is_static(axes[dim])
            for factor, coordinate in zip(axes[dim], self._coordinates(axes[dim]), strict=True)
            if isinstance(factor.size, Size)
        ]
        return functools.reduce(lax.bitwise_and, tests) if tests else None

    def masked(self, x: Padded, dims: Sequence[int] | None = None, fill: Any = 0) -> Array:
        """The array, with `fill` in the padding of `dims`, or of all."""
        real = self.is_real(x.axes, x.dynamic if dims is None else dims)
        if real is None:
            return x.array
        filling = jnp.broadcast_to(jnp.asarray(fill, x.array.dtype), x.array.shape)
        return lax.select(jnp.broadcast_to(real, x.array.shape), x.array, filling)

    def taken(self, x: Padded, dim: int, axis: Axis, source: Callable[[Array], Array]) -> Padded:
        """Along `dim`, element i of the result is element `source(i)` of `x`."""
        places = self.positions(x.axes[dim], source(self.indices(axis)))
        return x.with_axis(dim, axis, jnp.take(x.array, places, dim, mode="clip"))

    def laid_out(self, x: Padded, dim: int, axis: Axis) -> Padded:
        if x.axes[dim] == axis:
            return x
        if size_of(x.axes[dim]) != size_of(axis):
            raise NoRuleError("Two axes that should agree have different sizes.")
        if len(x.axes[dim]) == len(axis) == 1:
            return x.with_axis(dim, axis, resized(x.array, dim, 0, extent_of(axis)))
        return self.taken(x, dim, axis, lambda index: index)

    def like(self, x: Padded, axes: Sequence[Axis]) -> Padded:
        for dim, axis in enumerate(axes):
            x = self.laid_out(x, dim, axis)
        return x

    def compact(self, x: Padded, dims: Sequence[int]) -> Padded:
        """With all the padding of `dims` at their ends."""
        for dim in dims:
            if len(x.axes[dim]) > 1:
                x = self.laid_out(x, dim, self.bucket.compact(size_of(x.axes[dim])))
        return x

    def aligned(self, operands: Sequence[Padded], skipped: int | None = None) -> list[Padded]:
        """Operands of one rank with equal layouts, but for axes of size 1 and `skipped`."""
        found = list(operands)
        for dim in {dim for x in operands for dim in x.dynamic} - {skipped}:
            axis = max((x.axes[dim] for x in found if dim in x.dynamic), key=len)
            found = [self.laid_out(x, dim, axis) if dim in x.dynamic else x for x in found]
        return found

    def shifted(self, x: Padded, dim: int, start: Any, extent: int, ahead: bool = True) -> Array:
        """Along `dim`, position i has element i + `start`, and anything if there is none.

        The caller promises that a `start` which is not an int is at least 0 if `ahead`, and
        otherwise that it is between -`extent` and 0.
        """
        array = self.compact(x, [dim]).array
        if isinstance(start, int):
            return resized(array, dim, -start, extent)
        low, length = (0, array.shape[dim] + extent) if ahead else (extent, 2 * extent)
        start = self.value(start) + np.int32(low)
        room = resized(array, dim, low, length)
        return lax.dynamic_slice_in_dim(room, start, extent, dim, allow_negative_indices=False)

    def window(self, x: Padded, dim: int, start: Any, size: Any, stride: int = 1) -> Padded:
        if stride == 1 and size == size_of(x.axes[dim]):
            return x
        axis = self.bucket.compact(size)
        if stride == 1 and not varies(size) and not isinstance(start, int):
            array = self.compact(x, [dim]).array
            part = lax.dynamic_slice_in_dim(
                array, self.value(start), extent_of(axis), dim, allow_negative_indices=False
            )
            return x.with_axis(dim, axis, part)
        span = self.shifted(x, dim, start, max((extent_of(axis) - 1) * stride + 1, 0))
        return x.with_axis(dim, axis, lax.slice_in_dim(span, 0, None, stride, dim))

    def written(self, base: Padded, part: Padded, starts: Sequence[Any]) -> Padded:
        """`base`, with `part` in place of the block at `starts`."""
        cut = [dim for dim, size in enumerate(part.shape) if size != base.shape[dim]]
        base = self.compact(base, cut)
        for dim in set(range(len(starts))) - set(cut):
            part = self.laid_out(part, dim, base.axes[dim])
        if all(is_static(part.axes[dim]) for dim in cut):
            corner = [self.value(start if dim in cut else 0) for dim, start in enumerate(starts)]
            array = lax.dynamic_update_slice(
                base.array, part.array, corner, allow_negative_indices=False
            )
            return Padded(array, base.axes)
        inside = jnp.bool(True)
        for dim in cut:
            index, first = self.indices(base.axes[dim]), self.value(starts[dim])
            covered = (index >= first) & (index < first + self.value(part.shape[dim]))
            inside &= along(covered, dim, len(starts))
            moved = self.shifted(part, dim, -starts[dim], len(index), ahead=False)
            part = part.with_axis(dim, base.axes[dim], moved)
        inside = jnp.broadcast_to(inside, base.array.shape)
        return Padded(lax.select(inside, part.array, base.array), base.axes)

    def reshaped(self, x: Padded, shape: Sequence[Any]) -> Padded:
        shape = list(map(settled, shape))
        if x.counts or (axes := _regrouped(x.axes, shape)) is None:
            axes = tuple(map(self.bucket.usual, shape))
            is_small = math.prod(map(extent_of, axes)) < 2**31
            index = self.flat_indices(axes, np.int32 if is_small else np.int64)
            if x.counts:
                return Padded(index.astype(x.array.dtype), axes)
            places = self.positions(sum(x.axes, ()), index)
            return Padded(jnp.take(x.array.ravel(), places, mode="clip"), axes)
        self.bucket.note(axes)
        return Padded(lax.reshape(x.array, list(map(extent_of, axes))), axes)


def _merged(factors: Sequence[Factor]) -> list[Factor]:
    """A factor with no padding leaves no gap in the one outside it, so the two are one."""
    found: list[Factor] = []
    for size, extent in factors:
        if found and not varies(size):
            found[-1] = Factor(found[-1].size * size, found[-1].extent * extent)
        elif varies(size) or size != 1:
            found.append(Factor(size, extent))
    return found


def _regrouped(axes: Sequence[Axis], shape: Sequence[Any]) -> tuple[Axis, ...] | None:
    """The axes after a reshape that moves nothing, or None if there is no such reshape."""
    left, found = _merged(sum(axes, ())), []
    for size in shape[::-1]:
        own: list[Factor] = []
        while size != 1:
            if not left:
                return None
            inner = left.pop()
            if size == inner.size:
                own, size = [inner, *own], 1
            elif not varies(size) and inner.extent % size == 0 and inner.size % size == 0:
                left.append(Factor(settled(inner.size // size), inner.extent // size))
                own, size = [Factor(size, size), *own], 1
            elif size % inner.size == 0:
                own, size = [inner, *own], settled(size // inner.size)
            else:
                return None
        found.append(tuple(_merged(own)) or static(1))
    return None if _merged(left) else tuple(found[::-1])
