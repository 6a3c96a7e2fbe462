"""`torch.nn.GRU` itself, whose time steps are compiled as a loop."""

from torch.nn import GRU

__all__ = ["GRU"]
