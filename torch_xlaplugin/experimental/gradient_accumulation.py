"""Accumulates gradients over microbatches in one compiled loop."""

from torch_xlaplugin._compat.loops import gradient_accumulation

__all__ = ["gradient_accumulation"]
