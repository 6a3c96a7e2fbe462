"""Rules for primitives that move elements to places which follow from the sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import core, lax
from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.dynamic.buckets import extent_of
from torch_xlaplugin._lowering.dynamic.interpreter import bound, rule, shape_of
from torch_xlaplugin._lowering.dynamic.padded import (
    NoRuleError,
    Padded,
    Padder,
    along,
    resized,
    static,
)
from torch_xlaplugin._lowering.ir.sizes import Size, settled, varies


def _transposed(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(lax.transpose(x.array, order), tuple(x.axes[dim] for dim in order))


@rule("transpose")
def transpose(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    return _transposed(x, eqn.params["permutation"])


@rule("reshape squeeze")
def reshape(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"]:
        x = _transposed(x, eqn.params["dimensions"])
    return padder.reshaped(x, shape_of(eqn))


def _broadcast(padder: Padder, x: Padded, shape: Sequence[Any], dims: Sequence[int]) -> Padded:
    kept = {dim: x.axes[own] for own, dim in enumerate(dims) if own in x.dynamic}
    axes = tuple(kept.get(dim) or padder.bucket.usual(size) for dim, size in enumerate(shape))
    return Padded(lax.broadcast_in_dim(x.array, list(map(extent_of, axes)), dims), axes)


@rule("broadcast_in_dim")
def broadcast(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    return _broadcast(padder, x, shape_of(eqn), eqn.params["broadcast_dimensions"])


@rule("tile")
def tile(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    shape = [size for pair in zip(eqn.params["reps"], x.shape, strict=True) for size in pair]
    return padder.reshaped(_broadcast(padder, x, shape, range(1, len(shape), 2)), shape_of(eqn))


@rule("rev")
def reverse(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    for dim in eqn.params["dimensions"]:
        if dim in x.dynamic:
            last = padder.value(x.shape[dim]) - 1
            x = padder.taken(x, dim, x.axes[dim], last.__sub__)
        else:
            x = Padded(lax.rev(x.array, [dim]), x.axes)
    return x


def _start(start: Any) -> Any:
    """One that has not varied may yet do so, and keeping it dynamic costs little."""
    return start if isinstance(start, Size) else int(start)


@rule("slice")
def static_slice(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(x.axes)
    # Static axes go first, so that the others have less to move.
    for dim, size in sorted(enumerate(shape_of(eqn)), key=lambda each: varies(each[1])):
        x = padder.window(x, dim, _start(starts[dim]), size, int(strides[dim]))
    return x


def _clamped(padder: Padder, starts: Sequence[Padded], whole: Any, part: Any) -> list[Any]:
    return [
        padder.value(jnp.clip(start.array, 0, padder.value(n - k, start.array.dtype)))
        if n != k
        else 0
        for start, n, k in zip(starts, whole, part, strict=True)
    ]


@rule("dynamic_slice")
def dynamic_slice(padder: Padder, eqn: JaxprEqn, x: Padded, *starts: Padded) -> Padded:
    for dim, start in enumerate(_clamped(padder, starts, x.shape, sizes := shape_of(eqn))):
        x = padder.window(x, dim, start, sizes[dim])
    return x


@rule("dynamic_update_slice")
def update(padder: Padder, eqn: JaxprEqn, x: Padded, part: Padded, *starts: Padded) -> Padded:
    return padder.written(x, part, _clamped(padder, starts, x.shape, part.shape))


@rule("split")
def split(padder: Padder, eqn: JaxprEqn, x: Padded) -> list[Padded]:
    dim, sizes = eqn.params["axis"], [s if varies(s) else int(s) for s in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [padder.window(x, dim, start, size) for size, start in zip(sizes, starts, strict=False)]


@rule("concatenate")
def concatenate(padder: Padder, eqn: JaxprEqn, *parts: Padded) -> Padded:
    dim = eqn.params["dimension"]
    first, *others = parts = tuple(padder.aligned(parts, skipped=dim))
    if not any(dim in x.dynamic for x in parts):
        array = bound(eqn, *(x.array for x in parts))
        return first.with_axis(dim, static(array.shape[dim]), array)
    axis, start = padder.bucket.compact(shape_of(eqn)[dim]), first.shape[dim]
    joined = first.with_axis(dim, axis, padder.shifted(first, dim, 0, extent_of(axis)))
    for x in others:
        joined = padder.written(joined, x, [start if d == dim else 0 for d in range(len(x.axes))])
        start += x.shape[dim]
    return joined


@rule("stack")
def stack(padder: Padder, eqn: JaxprEqn, *parts: Padded) -> Padded:
    dim, parts = eqn.params["axis"], tuple(padder.aligned(parts))
    axes = *parts[0].axes[:dim], static(len(parts)), *parts[0].axes[dim:]
    return Padded(bound(eqn, *(x.array for x in parts)), axes)


@rule("unstack")
def unstack(padder: Padder, eqn: JaxprEqn, x: Padded) -> list[Padded]:
    if (dim := eqn.params["axis"]) in x.dynamic:
        raise NoRuleError("The number of results must be fixed.")
    return [Padded(part, (*x.axes[:dim], *x.axes[dim + 1 :])) for part in bound(eqn, x.array)]


@rule("pad")
def pad(padder: Padder, eqn: JaxprEqn, x: Padded, fill: Padded) -> Padded:
    for dim, (low, high, gap) in enumerate(eqn.params["padding_config"]):
        if not any(isinstance(n, Size) or n for n in (low, high, gap)):
            continue
        x, gap, low = padder.compact(x, [dim]), int(gap), _start(low)
        length = core.max_dim(x.shape[dim] + (x.shape[dim] - 1) * gap, 0) if gap else x.shape[dim]
        spread = lax.pad(
            x.array, fill.array, [(0, 0, gap * (d == dim)) for d in range(x.array.ndim)]
        )
        axis = padder.bucket.compact(shape_of(eqn)[dim])
        index = padder.indices(axis) - padder.value(low)
        if isinstance(low, int):
            moved = resized(spread, dim, low, extent_of(axis))
        else:
            moved = jnp.take(spread, index, dim, mode="clip")
        inside = along((index >= 0) & (index < padder.value(settled(length))), dim, len(x.axes))
        x = x.with_axis(dim, axis, jnp.where(inside, moved, fill.array))
    return x
