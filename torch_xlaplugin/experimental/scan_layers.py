"""Runs a stack of layers of one kind as a loop, whose body is compiled once."""

from torch_xlaplugin._compat.loops import scan_layers

__all__ = ["scan_layers"]
