"""Tensors made from numbers."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, lowers
from torch_xlaplugin._lowering.ops._common import counting_dtype, is_inexact


@lowers(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero)
def zeros(like: Any, size: Any = None) -> Array:
    return jnp.array(False)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(like: Any, size: Any = None) -> Array:
    return jnp.array(True)


@lowers(aten.full.default, aten.full_like, aten.fill)
def full(like: Any, value: Scalar) -> Array:
    return value


@lowers(aten.new_full)
def new_full(like: Array, size: list[int], value: Scalar) -> Array:
    return value


@lowers(aten.scalar_tensor)
def scalar_tensor(value: Scalar) -> Array:
    return value


@lowers(aten.arange.start, aten.arange.start_step)
def arange(start: Scalar, end: Scalar, step: Scalar = 1, *, out: ShapeDtypeStruct) -> Array:
    exact = jnp.float64 if is_inexact(out) else jnp.int64
    return jnp.asarray(start, exact) + jnp.asarray(step, exact) * lax.iota(exact, out.shape[0])


@lowers(aten.arange.default)
def arange_from_zero(end: Scalar, *, out: ShapeDtypeStruct) -> Array:
    return lax.iota(counting_dtype(out.shape[0]), out.shape[0])


@lowers(aten.eye)
def eye(rows: int, columns: int | None = None) -> Array:
    return jnp.eye(rows, columns, dtype=jnp.bool)
