"""A gradient scaler's check in few kernels."""

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.ops.training import all_finite
from torch_xlaplugin._lowering.selection import replaces


@replaces(all_finite, "cuda", "grouped_finite_check")
def _by_size(*grads: Array) -> Array:
    """A reduction costs a GPU a kernel or two, so gradients of one size share theirs."""
    flags: dict[int, Array] = {}
    for grad in grads:
        flags[grad.size] = jnp.isfinite(grad).ravel() & flags.get(grad.size, True)
    return lax.optimization_barrier(jnp.stack([f.all() for f in flags.values()] or [True])).all()
