"""A GPU's float32 quotients and roots are off by up to two bits, even where they could be exact."""

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering import arithmetic_guards
from torch_xlaplugin._lowering.selection import replaces


def _is_float32(x: Array, *_: Array) -> bool:
    return x.dtype == jnp.float32


def _corrected(estimate: Array, correction: Array) -> Array:
    return jnp.where(lax.is_finite(correction) & (correction != 0), estimate + correction, estimate)


@replaces(arithmetic_guards.quotient, "cuda", None, when=_is_float32)
def _quotient(a: Array, b: Array) -> Array:
    a, b = arithmetic_guards.entangled(a, b)
    quotient = a / b
    return _corrected(quotient, (a - quotient * b) / b)


@replaces(arithmetic_guards.root, "cuda", None, when=_is_float32)
def _root(x: Array) -> Array:
    root = lax.sqrt(x)
    return _corrected(root, (x - root * root) / (root + root))
