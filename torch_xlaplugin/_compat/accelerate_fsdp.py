"""Accelerate's FSDP plugin, on several ranks.

Where it finds torch_xla, Accelerate drops the plugin and still leaves the gradients to it, so each
rank would train a model of its own. It is sent down its path for GPUs instead, with our backend.
"""

import functools
import sys
from typing import Any

import torch.distributed as dist

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime import world


@functools.cache
def _teach(module: Any) -> None:
    check, kinds = module.AcceleratorState._check_initialized, module.DistributedType

    # `Accelerator` calls it between starting the device and looking at its plugins.
    def choose_fsdp(state: Any, *args: Any, **kwargs: Any) -> None:
        check(state, *args, **kwargs)
        is_wanted = settings.text("ACCELERATE_USE_FSDP").lower() == "true"
        if is_wanted and not state.initialized and state.distributed_type == kinds.XLA:
            if not dist.is_initialized():
                dist.init_process_group("xla", init_method="xla://")
            # It counts as not initialized for as long as the two are equal.
            state.distributed_type = module.PartialState().distributed_type = kinds.MULTI_GPU

    module.AcceleratorState._check_initialized = choose_fsdp


def install() -> None:
    """For the moment when Accelerate, if anybody, is starting the device."""
    module = sys.modules.get("accelerate.state")
    if hasattr(module, "AcceleratorState") and world.current().size > 1:
        _teach(module)
