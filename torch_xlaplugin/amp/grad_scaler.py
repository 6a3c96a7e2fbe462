"""A gradient scaler that leaves the decision to skip a step to the device."""

from torch_xlaplugin._compat.amp import GradScaler

__all__ = ["GradScaler"]
