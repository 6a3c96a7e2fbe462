"""What Accelerate does with torch_xla and should not do with us. transformers relies on it too."""

import functools
import os
import sys
from typing import Any

import torch.distributed as dist

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime import world


def _honour_cpu(state: Any) -> None:
    """Wherever it finds torch_xla, it chooses that, even with `cpu=True`."""
    prepare = state.PartialState._prepare_backend

    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        is_available = state.is_torch_xla_available
        state.is_torch_xla_available = lambda: not cpu and is_available()
        try:
            return prepare(self, cpu, *args, **kwargs)
        finally:
            state.is_torch_xla_available = is_available

    state.PartialState._prepare_backend = prepare_backend


def _use_autocast_on_tpus(state: Any, accelerator: Any) -> None:
    """There it would set torch_xla's variables for storing float32 as bfloat16, which we lack."""
    start, has_bf16 = state.AcceleratorState.__init__, accelerator.is_bf16_available

    @functools.wraps(start)
    def initialize(*args: Any, **kwargs: Any) -> None:
        unset = {"XLA_USE_BF16", "XLA_DOWNCAST_BF16"} - os.environ.keys()
        start(*args, **kwargs)
        for name in unset:
            os.environ.pop(name, None)

    state.AcceleratorState.__init__ = initialize
    accelerator.is_bf16_available = lambda ignore_tpu=False: has_bf16()


def _keep_fsdp(state: Any) -> None:
    """It drops its FSDP plugin and still leaves the gradients to it, so each rank would train a
    model of its own. It is sent down its path for GPUs instead, with our backend.
    """
    check, kinds = state.AcceleratorState._check_initialized, state.DistributedType

    # `Accelerator` calls it between starting the device and looking at its plugins.
    def choose_fsdp(self: Any, *args: Any, **kwargs: Any) -> None:
        check(self, *args, **kwargs)
        is_wanted = settings.text("ACCELERATE_USE_FSDP").lower() == "true"
        is_due = is_wanted and not self.initialized and self.distributed_type == kinds.XLA
        if is_due and world.current().size > 1:
            if not dist.is_initialized():
                dist.init_process_group("xla", init_method="xla://")
            # It counts as not initialized for as long as the two are equal.
            self.distributed_type = state.PartialState().distributed_type = kinds.MULTI_GPU

    state.AcceleratorState._check_initialized = choose_fsdp


@functools.cache
def _teach(state: Any, accelerator: Any) -> None:
    _honour_cpu(state)
    _use_autocast_on_tpus(state, accelerator)
    _keep_fsdp(state)


def install() -> None:
    """Accelerate imports us before it has its classes, so this is tried at each of its imports."""
    accelerator = sys.modules.get("accelerate.accelerator")
    if hasattr(accelerator, "Accelerator"):
        _teach(sys.modules["accelerate.state"], accelerator)
