"""The contraction behind `nn.Bilinear` and its gradients."""

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import Precision, aten, lowers


@lowers(aten._trilinear, promote="widen")
def trilinear(
    a: Array,
    b: Array,
    c: Array,
    a_lacks: list[int],
    b_lacks: list[int],
    c_lacks: list[int],
    summed: list[int],
    unrolled: int,
    *,
    precision: Precision,
) -> Array:
    rank = a.ndim + len(a_lacks)

    def without(dims: list[int]) -> list[int]:
        return [dim for dim in range(rank) if dim not in dims and dim - rank not in dims]

    terms = a, without(a_lacks), b, without(b_lacks), c, without(c_lacks)
    return jnp.einsum(*terms, without(summed), precision=precision.matmul)
