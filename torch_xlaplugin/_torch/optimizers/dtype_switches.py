"""Warns of the variables by which torch_xla stored float32 tensors in half precision.

They do nothing here, where a tensor has the dtype that it says. A library may set them
long after this package is imported, so they are looked for when an optimizer steps.
"""

import warnings
import weakref

import torch

from torch_xlaplugin._base import settings
from torch_xlaplugin._torch.optimizers.groups import parameters

_SWITCHES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_F16", "XLA_USE_FP16")

_seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def before_step(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _seen:
        return
    _seen.add(optimizer)
    switch = next(filter(settings.says_yes, _SWITCHES), None)
    kinds = ((p.device.type, p.dtype) for p in parameters(optimizer))
    if switch and ("xla", torch.float32) in kinds:
        warnings.warn(
            f"{switch} is set, but torch_xlaplugin ignores it, and these parameters are float32. "
            "For half precision, use torch.autocast('xla') or model.to(torch.bfloat16).",
            stacklevel=4,
        )
