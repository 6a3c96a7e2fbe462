"""Reductions and cumulative ones. `keepdim` is unused, since each result is reshaped anyway."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops._common import (
    Out,
    axes_of,
    axis_of,
    is_inexact,
    mean_for_centring,
    summed,
)

Dims = list[int] | int | None


def _accumulated(x: Array, out: Out) -> Array:
    return cast(cast(x, out.dtype), widened(out.dtype))


def _count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


@lowers(aten.sum)
def total(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Out) -> Array:
    return summed(_accumulated(x, out), axes=axes_of(x, dim))


@lowers(aten.prod)
def product(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Out) -> Array:
    return _accumulated(x, out).prod(axes_of(x, dim))


@lowers(aten.mean)
def mean(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Out) -> Array:
    return total(x, dim, out=out) / _count(x, dim)


@lowers(aten.amax, aten.max.default)
def amax(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.max(axes_of(x, dim))


@lowers(aten.amin, aten.min.default)
def amin(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return x.min(axes_of(x, dim))


@lowers(aten.argmax)
def argmax(x: Array, dim: int | None, keepdim: bool) -> Array:
    return jnp.argmax(jnp.atleast_1d(x), None if dim is None else axis_of(x, dim))


@lowers(aten.argmin)
def argmin(x: Array, dim: int | None, keepdim: bool) -> Array:
    return jnp.argmin(jnp.atleast_1d(x), None if dim is None else axis_of(x, dim))


@lowers(aten.max.dim)
def max_with_index(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amax(x, dim), argmax(x, dim, keepdim)


@lowers(aten.min.dim)
def min_with_index(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amin(x, dim), argmin(x, dim, keepdim)


# Unlike the other reductions, these two take an empty list of dims literally.
@lowers(aten.all)
def all_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return (x != 0).all(() if dim == [] else axes_of(x, dim))


@lowers(aten.any)
def any_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return (x != 0).any(() if dim == [] else axes_of(x, dim))


@lowers(aten.var_mean.correction, promote="widen")
def var_mean(x: Array, dim: Dims, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    axes, count = axes_of(x, dim), _count(x, dim)
    centre = mean_for_centring(x, axes)
    squares = jnp.real((x - centre) * jnp.conj(x - centre)).sum(axes)
    return squares / jnp.maximum(count - (1 if correction is None else correction), 0), centre


@lowers(aten.var.correction, promote="widen")
def var(x: Array, dim: Dims, *, correction: Any, keepdim: bool) -> Array:
    return var_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@lowers(aten.hash_tensor)
def hash_tensor(x: Array, dim: Dims, *, keepdim: bool, mode: int) -> Array:
    wide = x.astype(jnp.float64 if is_inexact(x) else jnp.int64)
    return lax.reduce_xor(lax.bitcast_convert_type(wide, jnp.uint64), axes_of(x, dim))


@lowers(aten.linalg_vector_norm)
def vector_norm(x: Array, order: float, dim: Dims, keepdim: bool, *, out: Out) -> Array:
    axes = axes_of(x, dim)
    size = cast(jnp.abs(x), widened(out.dtype))
    if order == 0:
        return (size != 0).sum(axes)
    if math.isinf(order):
        return size.max(axes, initial=0) if order > 0 else size.min(axes)
    if order == 2:
        return lax.sqrt((size * size).sum(axes))
    return (size**order).sum(axes) ** (1 / order)


@lowers(aten.cumsum)
def cumsum(x: Array, dim: int, *, out: Out) -> Array:
    return jnp.cumsum(jnp.atleast_1d(_accumulated(x, out)), axis_of(x, dim))


@lowers(aten.cumprod)
def cumprod(x: Array, dim: int, *, out: Out) -> Array:
    return jnp.cumprod(jnp.atleast_1d(_accumulated(x, out)), axis_of(x, dim))


def _register_extreme(op: Any, reaches: Callable[[Array, Array], Array]) -> None:
    def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
        wins = (later[0] != later[0]) | reaches(later[0], earlier[0])
        return [jnp.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    @lowers(op)
    def running_extreme(x: Array, dim: int) -> list[Array]:
        x, axis = jnp.atleast_1d(x), axis_of(x, dim)
        places = lax.broadcasted_iota(jnp.int64, x.shape, axis)
        return lax.associative_scan(combine, [x, places], axis=axis)


_register_extreme(aten.cummax, operator.ge)
_register_extreme(aten.cummin, operator.le)


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote="widen")
def logcumsumexp(x: Array, dim: int) -> Array:
    return lax.associative_scan(_log_add, jnp.atleast_1d(x), axis=axis_of(x, dim))


def _log_add(a: Array, b: Array) -> Array:
    if not jnp.iscomplexobj(a):
        return jnp.logaddexp(a, b)
    # Eager does not wrap the phase: it stays near that of the larger term.
    high, low = jnp.where(a.real < b.real, b, a), jnp.where(a.real < b.real, a, b)
    return jnp.where(low.real == -jnp.inf, high, high + jnp.log1p(jnp.exp(low - high)))
