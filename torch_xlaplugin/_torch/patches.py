"""Changes to torch, which treats the name "xla" as torch_xla's storage-less device."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import swa_utils

from torch_xlaplugin._torch import dlpack


def _forget_xla(function: Callable[..., Any]) -> None:
    """Takes "xla" out of the list of devices that `function` treats as having no storage.

    Editing the constant keeps the rest of torch's code, whatever its version.
    """
    code = function.__code__
    constants = tuple(
        tuple(name for name in value if name != "xla") if isinstance(value, tuple) else value
        for value in code.co_consts
    )
    function.__code__ = code.replace(co_consts=constants)


def _default_to_bfloat16() -> None:
    """Scripts for torch_xla count on `torch.autocast("xla")` needing no gradient scaler.

    torch keeps the default for each thread, and starts each with float16.
    """
    autocast: Any = torch.amp.autocast
    initialize, thread = autocast.__init__, threading.local()

    def set_once() -> None:
        if not vars(thread) and not torch.is_autocast_enabled("xla"):
            torch.set_autocast_dtype("xla", torch.bfloat16)
            thread.has_default = True

    @functools.wraps(initialize)
    def initialize_with_default(self: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            set_once()
        initialize(self, *args, **kwargs)

    set_once()
    autocast.__init__ = initialize_with_default


def _average_one_by_one() -> None:
    """`AveragedModel`'s `_foreach_` form raises for integer buffers, unlike the CPU's form."""
    module: Any = swa_utils
    devices = module._get_foreach_kernels_supported_devices
    module._get_foreach_kernels_supported_devices = lambda: [d for d in devices() if d != "xla"]


def apply() -> None:
    # Both would copy each tensor by itself, and views and tied weights would stop sharing memory.
    _forget_xla(torch.Tensor.__deepcopy__)
    _forget_xla(torch.Tensor._reduce_ex_internal)

    dlpack.register()

    # The built-in property tests for torch_xla's dispatch key.
    torch.Tensor.is_xla = property(lambda self: self.device.type == "xla")  # type: ignore[attr-defined]

    _default_to_bfloat16()
    _average_one_by_one()

    # transformers puts native kernels into the models that it loads. They cannot take xla tensors,
    # and `model.train()` would fail when it finds none for this device.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")

    # DataLoader forks its workers. They leave the device alone, and get an error if they do not.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called.*JAX", RuntimeWarning)
