"""Sorting, order statistics and searching. NaN is greater than every number."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, elementwise, lowers
from torch_xlaplugin._lowering.ir import bounds
from torch_xlaplugin._lowering.ir.checks import checked_index
from torch_xlaplugin._lowering.ops._common import axis_of, counting_dtype, is_inexact

Pair = tuple[Array, Array]

# Up to this many, `isin` compares with every candidate in one fused loop, which beats sorting them.
_FEW_CANDIDATES = 64


def _positions(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(counting_dtype(x.shape[axis]), x.shape, axis)


def _rows(x: Array, dim: int) -> Array:
    return jnp.moveaxis(jnp.atleast_1d(x), axis_of(x, dim), -1)


def _pick(pair: Pair, rank: Array) -> list[Array]:
    return [jnp.take_along_axis(part, rank[..., None], -1, mode="clip") for part in pair]


@lowers(aten.sort.default, aten.sort.stable)
def sort(x: Array, dim: int, descending: bool, stable: bool | None = None) -> Pair:
    x, axis = jnp.atleast_1d(x), axis_of(x, dim)
    # Reversing both before and after keeps equal elements in their order.
    flipped = (axis,) if descending else ()
    pair = lax.rev(x, flipped), lax.rev(_positions(x, axis), flipped)
    values, places = lax.sort(pair, axis, is_stable=True, num_keys=1)
    return lax.rev(values, flipped), lax.rev(places, flipped)


@lowers(aten.topk, promote="widen")
def topk(x: Array, k: int, dim: int, largest: bool, ordered: bool) -> list[Array]:
    rows = _rows(x, dim)
    if is_inexact(x):
        # XLA orders NaNs by their sign.
        keys = jnp.where(rows != rows, jnp.nan, rows)
        keys = keys if largest else -keys
    else:
        keys = rows if largest else ~rows
    places = lax.top_k(keys, k)[1]
    values = jnp.take_along_axis(rows, places, -1, mode="clip")
    return [jnp.moveaxis(part, -1, axis_of(x, dim)) for part in (values, places)]


@lowers(aten.kthvalue)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool) -> list[Array]:
    return [part[..., k - 1] for part in sort(_rows(x, dim), -1, False)]


def _register_median(packet: Any, skips_nan: bool) -> None:
    @lowers(packet.dim)
    def along_dim(x: Array, dim: int, keepdim: bool) -> list[Array]:
        rows = _rows(x, dim)
        size, numbers = rows.shape[-1], (rows == rows).sum(-1)
        if skips_nan:
            rank = (jnp.where(numbers > 0, numbers, size) - 1) // 2
        else:
            rank = jnp.where(numbers < size, numbers, (size - 1) // 2)
        return _pick(sort(rows, -1, False), rank)

    @lowers(packet.default)
    def over_all(x: Array) -> Any:
        if not x.size:
            return jnp.nan if is_inexact(x) else jnp.iinfo(x.dtype).min * (x.dtype.itemsize >= 4)
        return along_dim(x.ravel(), 0, False)[0]


_register_median(aten.median, skips_nan=False)
_register_median(aten.nanmedian, skips_nan=True)


@lowers(aten.mode)
def mode(x: Array, dim: int, keepdim: bool) -> list[Array]:
    values, places = sort(_rows(x, dim), -1, False)
    position = _positions(values, values.ndim - 1)
    starts = jnp.where(values != jnp.roll(values, 1, -1), position, 0)
    # The end of the first longest run: the smallest such value, at its last index.
    return _pick((values, places), jnp.argmax(position - lax.cummax(starts, values.ndim - 1), -1))


def _search(edges: Array, x: Array, right: bool) -> Array:
    """Eager's own bisection, so that NaN and unsorted edges give the same results as in eager."""
    size, shape = edges.shape[-1], x.shape
    x = x.ravel() if edges.ndim == 1 else x

    def halve(_: Any, ends: Pair) -> Pair:
        low, high = ends
        middle = low + (high - low) // 2
        edge = jnp.take_along_axis(edges, middle, -1, mode="clip")
        below = (edge > x if right else edge >= x) | (low == high)
        return jnp.where(below, low, middle + 1), jnp.where(below, middle, high)

    low = jnp.zeros(x.shape, counting_dtype(size))
    ends = lax.fori_loop(0, size.bit_length(), halve, (low, low + size)) if size else (low,)
    return bounds.known_between(ends[0], 0, size).reshape(shape)


def _comparable(edges: Array, x: Array) -> Pair:
    """Unlike JAX, torch compares integers with a Python float in float32."""
    if is_inexact(x) and x.weak_type and not is_inexact(edges):
        x = x.astype(jnp.float32)
    dtype = jnp.result_type(edges, x)
    return edges.astype(dtype), x.astype(dtype)


@lowers(aten.searchsorted)
def searchsorted(
    edges: Array, x: Scalar, *, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    if sorter is not None:
        edges = jnp.take_along_axis(edges, checked_index(sorter, edges.shape[-1]), -1)
    return _search(*_comparable(edges, x), right or side == "right")


@lowers(aten.bucketize)
def bucketize(x: Scalar, edges: Array, *, out_int32: bool, right: bool) -> Array:
    return _search(*_comparable(edges, x), right)


@elementwise(aten.isin)
def isin(x: Scalar, candidates: Scalar, *, assume_unique: bool, invert: bool) -> Array:
    candidates = candidates.ravel()
    if candidates.size <= _FEW_CANDIDATES:
        return (x[..., None] == candidates).any(-1) != invert
    ordered = jnp.sort(candidates)
    return (ordered.at[jnp.searchsorted(ordered, x)].get(mode="clip") == x) != invert
