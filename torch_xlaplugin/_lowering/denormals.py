"""Where a platform may have to be kept from treating denormal numbers as zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.selection import replaceable

_LEAST_WITH_A_NORMAL_SQUARE = 2.0**-63


@replaceable
def keep() -> Array:
    """Comes first in a program. It gives false, which has to be part of an output."""
    return jnp.zeros((), bool)


@replaceable
def opaque(x: Array) -> Array:
    return x


def unfolded(number: Any) -> Any:
    """A node's scalar. XLA flushes as it folds constants, so a tiny one is hidden from it."""
    is_tiny = isinstance(number, np.floating) and 0 < abs(number) < _LEAST_WITH_A_NORMAL_SQUARE
    return opaque(jnp.asarray(number)) if is_tiny else number


@replaceable
def exp(x: Array) -> Array:
    return lax.exp(x)


@replaceable
def log(x: Array) -> Array:
    return lax.log(x)


@replaceable
def rsqrt(x: Array) -> Array:
    return lax.rsqrt(x)
