"""Exchanges values with other array libraries."""

from typing import Any

import torch

from torch_xlaplugin._lowering.ir.arrays import require_xla as _require_xla
from torch_xlaplugin._torch.dlpack import take as _take

__all__ = ["from_dlpack", "to_dlpack"]


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule with a copy of the tensor, in the memory of the platform that it is on."""
    _require_xla("to_dlpack", [xla_tensor], ValueError)
    return torch.to_dlpack(xla_tensor)


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """An xla tensor with the values of a capsule, or of any array that has `__dlpack__`.

    A JAX array on the same device shares its memory, and anything else is copied.
    """
    return _take(ext_tensor)
