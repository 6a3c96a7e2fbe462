"""A Triton kernel needs the address of a CUDA tensor, which an xla tensor does not have."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xlaplugin._base.extension import _C


def launcher(theirs: Callable[..., Any], kernel: Any, grid: Any) -> Callable[..., Any]:
    """Wraps `kernel[grid]`, so that a launch with an xla tensor raises a clear error."""
    launch = theirs(kernel, grid)

    def checked(*args: Any, **kwargs: Any) -> Any:
        tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        if any(x.device.type == "xla" for x in tensors):
            raise NotImplementedError(f"A Triton kernel was given an xla tensor. {_C.CUDA_ADVICE}")
        return launch(*args, **kwargs)

    return checked
