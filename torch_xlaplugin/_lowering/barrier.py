"""Asks XLA not to move or merge work across a point."""

from jax import Array, lax

from torch_xlaplugin._lowering.selection import replaceable


@replaceable
def barrier(*arrays: Array) -> list[Array]:
    """Returns `arrays`. XLA computes all before it uses any, and forgets how they were made."""
    return list(lax.optimization_barrier(arrays))
