"""`torch.isin`."""

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, elementwise

# Up to here comparing with every candidate, in one fused loop, beats sorting them.
_FEW = 64


@elementwise(aten.isin)
def isin(x: Scalar, candidates: Scalar, *, assume_unique: bool, invert: bool) -> Array:
    candidates = candidates.ravel()
    if candidates.size <= _FEW:
        return (x[..., None] == candidates).any(-1) != invert
    ordered = jnp.sort(candidates)
    return (ordered.at[jnp.searchsorted(ordered, x)].get(mode="clip") == x) != invert
