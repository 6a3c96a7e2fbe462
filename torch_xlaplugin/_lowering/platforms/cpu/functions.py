"""XLA:CPU's own elementary functions treat denormals as zero, and can lose a NaN."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering import numerics
from torch_xlaplugin._lowering.selection import Function, replaces


def _keeping_nan(function: Function, x: Array) -> Array:
    """XLA's exponential converts a float to an integer, which LLVM leaves undefined for a NaN.

    So wherever LLVM can tell that the argument is NaN, it would write no result at all.
    """
    return lax.select(x == x, function(x), x)


def _is_real(x: Array) -> bool:
    return x.dtype in (jnp.float32, jnp.float64)


@replaces(numerics.exp, "cpu", None, when=_is_real)
def _exp(x: Array) -> Array:
    """Where the result is tiny, 64 is added to the argument. That sum is exact."""
    is_tiny = x < math.ceil(math.log(jnp.finfo(x.dtype).tiny))
    y = _keeping_nan(lax.exp, lax.select(is_tiny, x + 64, x))
    return lax.select(is_tiny, y * math.exp(-64), y)


@replaces(numerics.log, "cpu", None, when=_is_real)
def _log(x: Array) -> Array:
    is_tiny = x < jnp.finfo(x.dtype).tiny
    y = lax.log(lax.select(is_tiny, x * 2.0**64, x))
    return lax.select(is_tiny, y - 64 * math.log(2), y)


@replaces(numerics.rsqrt, "cpu", None, when=_is_real)
def _rsqrt(x: Array) -> Array:
    is_tiny = x < jnp.finfo(x.dtype).tiny
    y = lax.rsqrt(lax.select(is_tiny, x * 2.0**64, x))
    return lax.select(is_tiny, y * 2.0**32, y)


for _name in "exp", "expm1", "logistic", "sinh", "cosh", "erfc":
    _original = getattr(numerics, _name)
    replaces(_original, "cpu", None, when=lambda x: jnp.issubdtype(x.dtype, jnp.floating))(
        functools.partial(_keeping_nan, _original.default)
    )
