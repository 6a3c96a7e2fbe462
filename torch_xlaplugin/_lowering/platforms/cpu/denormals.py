"""XLA:CPU flushes denormals in its threads."""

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
