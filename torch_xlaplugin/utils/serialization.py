"""Saving and loading under the names that torch_xla had for large checkpoints."""

from typing import Any

import torch

from torch_xlaplugin.core import xla_model as _xm

__all__ = ["load", "save"]


def save(data: Any, path: Any, master_only: bool = True, global_master: bool = False) -> None:
    """`xm.save`. It writes one file, and holds one storage at a time on the host."""
    _xm.save(data, path, master_only, global_master)


def load(path: Any, weights_only: bool = True) -> Any:
    """`torch.load` onto the CPU, for what `save` wrote."""
    return torch.load(path, map_location="cpu", weights_only=weights_only)
