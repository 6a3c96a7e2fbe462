"""Division and square root that round exactly as torch's do. The xla device uses these too."""

import jax.numpy as jnp
from jax import Array, lax


def entangled(a: Array, b: Array) -> tuple[Array, Array]:
    """Makes `a` and `b` depend on each other, so that XLA cannot multiply by `1 / b` instead."""
    a, b = jnp.broadcast_arrays(a, b)
    a = lax.select(b == b, a, b)
    return a, lax.select(a == a, b, a)


def quotient(a: Array, b: Array) -> Array:
    return lax.div(*entangled(a, b)) if jnp.issubdtype(a.dtype, jnp.floating) else lax.div(a, b)


def _corrected(estimate: Array, correction: Array) -> Array:
    return jnp.where(lax.is_finite(correction) & (correction != 0), estimate + correction, estimate)


def quotient_on_cuda(a: Array, b: Array) -> Array:
    """A GPU's float32 quotients and roots are off by up to two bits, even where they are exact."""
    if a.dtype != jnp.float32:
        return quotient(a, b)
    a, b = entangled(a, b)
    estimate = a / b
    return _corrected(estimate, (a - estimate * b) / b)


def root_on_cuda(x: Array) -> Array:
    root = lax.sqrt(x)
    return _corrected(root, (x - root * root) / (root + root)) if x.dtype == jnp.float32 else root
