"""Patches what Accelerate, and through it transformers, does when it finds torch_xla."""

import functools
import os
import sys
from typing import Any

import torch.distributed as dist

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime import world


def _honour_cpu(state: Any) -> None:
    """Accelerate chooses torch_xla wherever it finds it, even with `cpu=True`."""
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
    """On a TPU, Accelerate would ask for bfloat16 by torch_xla's variables, which we ignore."""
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
    """Sends Accelerate's FSDP down its path for GPUs, with our backend. Its path for XLA drops the
    FSDP plugin and does not average the gradients, so each rank would train a model of its own.
    """
    check, kinds = state.AcceleratorState._check_initialized, state.DistributedType

    # `Accelerator` calls this between starting the device and looking at its plugins.
    def choose_fsdp(self: Any, *args: Any, **kwargs: Any) -> None:
        check(self, *args, **kwargs)
        is_wanted = settings.text("ACCELERATE_USE_FSDP").lower() == "true"
        is_due = is_wanted and not self.initialized and self.distributed_type == kinds.XLA
        if is_due and world.current().size > 1:
            if not dist.is_initialized():
                dist.init_process_group("xla", init_method="xla://")
            # Accelerate takes `self` for uninitialized as long as its state equals PartialState's.
            self.distributed_type = state.PartialState().distributed_type = kinds.MULTI_GPU

    state.AcceleratorState._check_initialized = choose_fsdp


@functools.cache
def _patch(state: Any, accelerator: Any) -> None:
    _honour_cpu(state)
    _use_autocast_on_tpus(state, accelerator)
    _keep_fsdp(state)


def install() -> None:
    """Accelerate imports us before it has its classes, so this is tried at each of its imports."""
    accelerator = sys.modules.get("accelerate.accelerator")
    if hasattr(accelerator, "Accelerator"):
        _patch(sys.modules["accelerate.state"], accelerator)
