"""The rounding guard, which keeps XLA from merging a float's arithmetic with its readers'."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

# Narrower floats are computed in float32, and the conversions already stand between operators.
GUARDED = np.dtype(np.float32), np.dtype(np.float64)


@jax.jit
def _rounded(x: Array) -> Array:
    return lax.select(x == x, x, lax.full_like(x, np.nan))


def rounded(x: Any) -> Any:
    """Returns `x`, and hides how it was made. Unlike a barrier, this fuses with its neighbours."""
    return _rounded(x) if x.dtype in GUARDED else x
