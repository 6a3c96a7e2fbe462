"""A loop over the rows of tensors, as one node."""

from torch_xlaplugin._compat.loops import scan

__all__ = ["scan"]
