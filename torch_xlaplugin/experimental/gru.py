"""torch's own layer, whose steps are compiled as a loop."""

from torch.nn import GRU

__all__ = ["GRU"]
