"""Collectives that have gradients; usually imported as `xf`.

Backward sends nothing: each rank's input gets the gradient of that rank's own loss.
"""

from torch_xlaplugin._compat.local_gradients import all_gather, all_reduce

__all__ = ["all_gather", "all_reduce"]
