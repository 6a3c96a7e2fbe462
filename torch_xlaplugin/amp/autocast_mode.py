"""Autocast that takes a device, as torch_xla's does."""

from torch_xlaplugin._compat.amp import autocast

__all__ = ["autocast"]
