"""Exchanges values with other array libraries.

The `from_dlpack` of NumPy, JAX and torch, and `torch.to_dlpack`, also take and copy an xla tensor.
"""

from typing import Any

import torch

from torch_xlaplugin._lowering.ir.arrays import require_xla as _require_xla
from torch_xlaplugin._torch.dlpack import take as _take

__all__ = ["from_dlpack", "to_dlpack"]


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule with a copy of the values: in GPU memory on CUDA, otherwise in host memory."""
    _require_xla("to_dlpack", [xla_tensor], ValueError)
    return torch.to_dlpack(xla_tensor)


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """An xla tensor with the values of a capsule, or of any array that has `__dlpack__`.

    A JAX array on the same device shares its memory. Anything else is copied through the host,
    and a CUDA source then needs a CUDA build of torch.
    """
    return _take(ext_tensor)
