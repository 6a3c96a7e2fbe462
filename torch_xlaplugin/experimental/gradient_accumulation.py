"""The small batches of a step, as one node."""

from torch_xlaplugin._compat.loops import gradient_accumulation

__all__ = ["gradient_accumulation"]
