"""Half-precision matmuls in the patterns that XLA hands to cuBLAS."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import Precision
from torch_xlaplugin._lowering.ir.specs import cast
from torch_xlaplugin._lowering.ops._common import is_inexact
from torch_xlaplugin._lowering.ops.matmul import matmul_and_term, plain_matmul
from torch_xlaplugin._lowering.selection import replaces


def _suits_cublas(a: Array, b: Array, **_: Any) -> bool:
    """Half precision, and no vector operand, for which XLA would emit its own reduction."""
    is_half = a.dtype in (jnp.float16, jnp.bfloat16)
    return is_half and b.ndim > 1 and 1 not in (a.shape[-2], b.shape[-1])


@replaces(plain_matmul, "cuda", "cublas_matmul", when=_suits_cublas)
def _narrow(a: Array, b: Array, *, precision: Precision, **_: Any) -> Array:
    """cuBLAS sums in float32 all the same, and writes half as much."""
    return jnp.matmul(a, b, precision=precision.matmul)


def _is_linear(x: Array, a: Array, b: Array, *factors: Array, **_: Any) -> bool:
    """Matches the call that `linear` makes. A float factor might be needed to avoid overflow."""
    return x.ndim == 1 and a.ndim == 2 and not any(map(is_inexact, factors)) and _suits_cublas(a, b)


@replaces(matmul_and_term, "cuda", "cublas_linear", when=_is_linear)
def _with_bias(x: Array, a: Array, b: Array, beta: Array, alpha: Array, **how: Any) -> Array:
    """With this pattern XLA gives the bias to cuBLAS, which adds it before it rounds and writes."""

    def times(term: Array, factor: Array) -> Array:
        scaled = cast(cast(term, jnp.float32) * cast(factor, jnp.float32), term.dtype)
        return jnp.where(factor == 1, term, scaled)

    return times(_narrow(a, b, **how), alpha) + jnp.where(beta == 0, 0, times(x, beta))
