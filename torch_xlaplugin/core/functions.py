"""Collectives that autograd passes through; usually imported as `xf`."""

from torch_xlaplugin._compat.local_gradients import all_gather, all_reduce

__all__ = ["all_gather", "all_reduce"]
