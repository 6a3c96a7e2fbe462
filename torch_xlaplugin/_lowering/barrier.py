"""Asks XLA not to move or merge work across a point."""

from jax import Array, lax

from torch_xlaplugin._lowering.selection import replaceable


@replaceable
def barrier(*arrays: Array) -> list[Array]:
    """`arrays`, all computed before any is used, and of unknown origin."""
    return list(lax.optimization_barrier(arrays))
