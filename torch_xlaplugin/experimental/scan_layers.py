"""A stack of like layers, as one node."""

from torch_xlaplugin._compat.loops import scan_layers

__all__ = ["scan_layers"]
