"""Exchanges values with other array libraries. Both directions copy."""

from typing import Any

import torch

from torch_xlaplugin._lowering.arrays import require_xla as _require_xla

__all__ = ["from_dlpack", "to_dlpack"]


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule with a copy of the tensor, in the memory of the platform that it is on."""
    _require_xla("to_dlpack", [xla_tensor], ValueError)
    return torch.to_dlpack(xla_tensor)


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """An xla tensor with a copy of a capsule's values, or of any array that has `__dlpack__`."""
    return torch.from_dlpack(ext_tensor).to("xla")
