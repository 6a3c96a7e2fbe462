"""An optimizer whose state is shared out among the ranks."""

from torch_xlaplugin._compat.sharded_ranks import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]
