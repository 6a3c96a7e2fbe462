"""The operator that asks XLA not to move or merge work across it."""

import torch
from jax import Array, lax

from torch_xlaplugin._base.extension import _C  # noqa: F401 (defines the operator)
from torch_xlaplugin._lowering.registry import lowers
from torch_xlaplugin._lowering.selection import replaceable

BARRIER = torch.ops.xlaplugin.barrier.default


@replaceable
def barrier(*arrays: Array) -> list[Array]:
    """`arrays`, all computed before any is used, and of unknown origin."""
    return list(lax.optimization_barrier(arrays))


@lowers(BARRIER, probe=False)
def _(tensors: list[Array]) -> list[Array]:
    return barrier(*tensors)
