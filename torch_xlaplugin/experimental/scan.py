"""A loop over the rows of tensors, whose body is compiled once."""

from torch_xlaplugin._compat.loops import scan

__all__ = ["scan"]
