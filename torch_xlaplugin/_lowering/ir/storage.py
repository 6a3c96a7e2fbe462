"""Reads and writes of a storage through a view. csrc/trace/cell.cpp records them."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir import forms
from torch_xlaplugin._lowering.ir.call import FLAG, INT, Scalars
from torch_xlaplugin._lowering.ir.checks import Check
from torch_xlaplugin._lowering.ir.specs import Layout

BLANK, READ, WRITE, RESTORE, EITHER = range(5)


def _physical_order(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -layout.strides[dim])


def bitcast(value: Array, dtype: np.dtype) -> Array:
    """The same bytes as another dtype, flat. A tail too short for one element is dropped."""
    if value.dtype == dtype:
        return value
    if jnp.iscomplexobj(value):
        return bitcast(jnp.stack([lax.real(value), lax.imag(value)], -1).ravel(), dtype)
    if value.dtype == jnp.bool:
        return bitcast(value.astype(jnp.uint8).ravel(), dtype)
    if dtype == jnp.bool:
        return bitcast(value, np.dtype(np.uint8)) != 0
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = bitcast(value, jnp.finfo(dtype).dtype).ravel()
        pairs = parts[: parts.size // 2 * 2].reshape(-1, 2)
        return lax.complex(pairs[:, 0], pairs[:, 1])
    if (ratio := dtype.itemsize // value.dtype.itemsize) > 1:
        value = value.ravel()[: value.size // ratio * ratio].reshape(-1, ratio)
    return lax.bitcast_convert_type(value, dtype).ravel()


def _resize_last(value: Array, size: int) -> Array:
    edges = [(0, 0, 0)] * (value.ndim - 1) + [(0, size - value.shape[-1], 0)]
    return lax.pad(value, np.zeros((), value.dtype), edges)


@dataclass
class Access:
    """A read or write through a view. It has the attributes of a `Call` that a graph needs."""

    kind: int
    conj: bool
    neg: bool
    is_block: bool
    view: Layout
    base: Layout
    _words: Sequence[int] = ()  # What it was decoded from.

    def __post_init__(self) -> None:
        self.name = ("xla::blank", "xla::read_view", "xla::write_view")[self.kind]
        self.operands = [self.base.spec, self.view.spec][: self.kind]
        self.results = [self.view.spec if self.kind != WRITE else self.base.spec]
        self.scalars = [] if self.kind == BLANK else [INT]
        self.checks: list[Check] = []
        self.random = self.computes = False
        self.varying: list[int] = []
        # The dimensions along which the view moves through the storage, outermost first.
        self._dims = [dim for dim in _physical_order(self.view) if self.view.strides[dim]]
        self._sizes = [self.view.shape[dim] for dim in self._dims]
        self._strides = [self.view.strides[dim] for dim in self._dims]
        # A view with no gaps is a block of the flat storage. XLA would copy all of a 1-dim storage,
        # such as a bucket of gradients, to write to it in another shape.
        spans = [size * stride for size, stride in zip(self._sizes, self._strides, strict=True)]
        has_no_gaps = self._strides == [*spans[1:], 1]
        self._is_flat = has_no_gaps and (len(self.base.shape) == 1 or not self.is_block)
        self.is_block |= self._is_flat

    @property
    def recipe(self) -> str:
        return repr((self.name, self.conj, self.neg, self.is_block, self.view, self.base))

    @functools.cached_property
    def form(self) -> forms.Form:
        return form_of(self._words)

    def resized(self, resizer: forms.Resizer) -> "Access":
        return decode(
            [resizer.number(word) if is_size else word for word, is_size in _sizes(self._words)]
        )

    def emit(self, operands: Sequence[Array], scalars: Scalars) -> tuple[list[Array], list[Array]]:
        spec = self.view.spec
        if self.kind == BLANK:
            return [lax.full(spec.shape, 0, spec.dtype)], []
        physical = lax.transpose(operands[0], _physical_order(self.base))
        storage = bitcast(physical, spec.dtype)
        if self.kind == READ:
            return [self._apply_flags(self._read(storage, scalars[0]))], []

        storage = self._write(storage, self._apply_flags(operands[1]), scalars[0])
        if storage.dtype != physical.dtype:
            byte = np.dtype(np.uint8)
            if tail := physical.size * physical.dtype.itemsize % storage.dtype.itemsize:
                rest = bitcast(physical, byte).ravel()[-tail:]
                storage = jnp.concatenate([bitcast(storage, byte).ravel(), rest])
            storage = bitcast(storage, physical.dtype)
        restored = lax.reshape(storage, physical.shape)
        return [lax.transpose(restored, np.argsort(_physical_order(self.base)).tolist())], []

    def _apply_flags(self, value: Array) -> Array:
        value = lax.conj(value) if self.conj else value
        return lax.neg(value) if self.neg else value

    def _block(self, size: int, offset: Any) -> tuple[list[int], list[Any], list[int]]:
        """The storage's shape in which the view is a block, the block's corner, and its shape."""
        units, sizes = self._strides, self._sizes
        if self._is_flat:
            units, sizes = [1], [math.prod(sizes)]
        if units[-1:] != [1]:
            units, sizes = [*units, 1], [*sizes, 1]
        spans = list(zip([size, *units], units, strict=False))
        shape = [outer // unit for outer, unit in spans]
        corner = [
            INT.type(0) if extent == length else offset % outer // unit
            for (outer, unit), extent, length in zip(spans, shape, sizes, strict=True)
        ]
        return shape, corner, sizes

    def _addresses(self, offset: Array | np.generic) -> Array:
        steps = (lax.broadcasted_iota(INT, self._sizes, i) * s for i, s in enumerate(self._strides))
        return sum(steps, jnp.asarray(offset))

    def _is_nested(self) -> bool:
        """Whether each stride exceeds the span of the inner dimensions, so no elements overlap."""
        reach = 0
        for size, stride in zip(self._sizes[::-1], self._strides[::-1], strict=True):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return True

    def _read(self, storage: Array, offset: Array | np.generic) -> Array:
        if self.is_block:
            shape, corner, sizes = self._block(storage.size, offset)
            value = lax.reshape(storage, shape)
            if sizes != shape:
                value = _slice(value, corner, sizes)
        elif self._is_nested():
            padded = _resize_last(storage.ravel(), storage.size + self._strides[0])
            value = _slice(padded, [offset], [self._sizes[0] * self._strides[0]])
            for size, stride in zip(self._sizes, self._strides, strict=True):
                value = _resize_last(value, size * stride).reshape(*value.shape[:-1], size, stride)
            value = value[..., 0]
        else:
            value = storage.ravel().at[self._addresses(offset)].get(mode="promise_in_bounds")
        value = lax.transpose(lax.reshape(value, self._sizes), np.argsort(self._dims).tolist())
        if math.prod(self._sizes) == math.prod(self.view.shape):
            return lax.reshape(value, self.view.shape)
        return lax.broadcast_in_dim(value, self.view.shape, sorted(self._dims))

    def _write(self, storage: Array, value: Array, offset: Array | np.generic) -> Array:
        limits = [n if s else 1 for n, s in zip(self.view.shape, self.view.strides, strict=True)]
        if limits != list(value.shape):
            value = lax.slice(value, [0] * value.ndim, limits)
        value = lax.reshape(lax.transpose(value, _physical_order(self.view)), self._sizes)
        if not self.is_block:
            targets = storage.ravel().at[self._addresses(offset)]
            return targets.set(value, mode="promise_in_bounds", unique_indices=self._is_nested())
        shape, corner, sizes = self._block(storage.size, offset)
        return lax.dynamic_update_slice(
            lax.reshape(storage, shape),
            lax.reshape(value, sizes),
            corner,
            allow_negative_indices=False,
        )


class Restore(Access):
    """Takes a flag, a storage's earlier value and its new one. A failure keeps the earlier."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(WRITE, False, False, False, layout, layout)
        self.name, self.scalars = "xla::keep_if_failed", []
        self.operands = [FLAG, *self.operands]

    def emit(self, operands: Sequence[Array], scalars: Scalars) -> tuple[list[Array], list[Array]]:
        return [lax.select(*operands)], []


class Either(Access):
    """Joins two flags of failed checks."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(WRITE, False, False, False, layout, layout)
        self.name, self.scalars = "xla::either_failed", []

    def emit(self, operands: Sequence[Array], scalars: Scalars) -> tuple[list[Array], list[Array]]:
        return [lax.bitwise_or(*operands)], []


def _slice(value: Array, corner: Sequence[Any], sizes: Sequence[int]) -> Array:
    if any(isinstance(start, Array) for start in corner):
        return lax.dynamic_slice(value, corner, sizes, allow_negative_indices=False)
    return lax.slice(value, corner, [c + n for c, n in zip(corner, sizes, strict=True)])


def decode(words: Sequence[int]) -> Access:
    """Reads the `access` of a C++ `Signature`."""
    kind, conj, neg, is_block, *rest = words

    def layouts(stream: Iterator[int]) -> Iterator[Layout]:
        for code in stream:
            rank = next(stream)
            shape, strides = (tuple(next(stream) for _ in range(rank)) for _ in range(2))
            yield Layout(shape, strides, _C.dtype_of(code))

    found = list(layouts(iter(rest)))
    if kind in (RESTORE, EITHER):
        access: Access = (Restore if kind == RESTORE else Either)(found[0])
    else:
        access = Access(kind, bool(conj), bool(neg), bool(is_block), found[0], found[-1])
    access._words = words
    return access


def _sizes(words: Sequence[int]) -> Iterator[tuple[int, bool]]:
    """Each word, and whether it is a size or a stride that the access's form leaves out."""
    dtype = 4
    for index, word in enumerate(words):
        if index == dtype + 2 + 2 * words[dtype + 1]:
            dtype = index
        yield word, index > dtype + 1 and word > 1


def form_of(words: Sequence[int]) -> forms.Form:
    """The form of `decode(words)`, which is quicker to find without it."""
    sizes = forms.Collector()
    return sizes.form([sizes.number(word) if is_size else word for word, is_size in _sizes(words)])
