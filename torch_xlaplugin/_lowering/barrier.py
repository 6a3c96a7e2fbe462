"""The operator that asks XLA not to move or merge work across it."""

import torch
from jax import Array

from torch_xlaplugin._base.extension import _C  # noqa: F401 (defines the operator)
from torch_xlaplugin._lowering import native
from torch_xlaplugin._lowering.registry import lowers

BARRIER = torch.ops.xlaplugin.barrier.default


@lowers(BARRIER, probe=False)
def _barrier(tensors: list[Array]) -> list[Array]:
    return native.barrier(tensors)
