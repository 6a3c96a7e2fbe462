"""XLA:CPU flushes denormals in its threads, and its own functions treat them as zero."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering import numerics
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

_SET_MODE = kernels.handler("denormals")


@replaces(numerics.keep_denormals, "cpu", None)
def _keep() -> Array:
    """XLA orders a program breadth first, so a call with no operands runs before all arithmetic."""
    return jax.ffi.ffi_call(_SET_MODE, ShapeDtypeStruct((), bool))()


def set_threads(device: Any) -> None:
    """Call this before a client's first run, which would set the mode too late for XLA's pool."""
    with jax.default_device(device):
        _alone().block_until_ready()


_alone = jax.jit(_keep)


@replaces(numerics.opaque, "cpu", None)
def _opaque(x: Array) -> Array:
    return lax.select(_keep(), jnp.zeros_like(x), x)


def _is_real(x: Array) -> bool:
    return x.dtype in (jnp.float32, jnp.float64)


@replaces(numerics.exp, "cpu", None, when=_is_real)
def _exp(x: Array) -> Array:
    """Where the result is tiny, 64 is added to the argument. That sum is exact."""
    is_tiny = x < math.ceil(math.log(jnp.finfo(x.dtype).tiny))
    y = lax.exp(lax.select(is_tiny, x + 64, x))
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
