"""Optimizers that skip a step on overflow without a read from the device.

`step(closure=None, found_inf=None)` leaves parameters, state and step count as they are if
`found_inf` is not zero. Otherwise each equals its namesake in `torch.optim`.
"""

from torch_xlaplugin._torch.optimizers.adam import Adam, AdamW
from torch_xlaplugin._torch.optimizers.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]
