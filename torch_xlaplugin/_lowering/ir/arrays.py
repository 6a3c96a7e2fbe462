"""Converts between NumPy arrays and tensors, even in dtypes that `Tensor.numpy` refuses."""

from collections.abc import Iterable

import numpy as np
import torch

from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES, jax_dtype


def to_device(array: np.ndarray) -> torch.Tensor:
    if not array.size:
        return torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device="xla")
    # torch wants memory that it may write to, though it only reads this.
    data = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
    return data.view(TORCH_DTYPES[array.dtype]).view(array.shape).to("xla")


def as_numpy(dense: torch.Tensor) -> np.ndarray:
    """The memory of a contiguous CPU tensor that covers its storage."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(dense.untyped_storage()).numpy()
    return raw.view(jax_dtype(dense.dtype)).reshape(dense.shape)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return as_numpy(copy.copy_(tensor.detach()))


def require_xla(name: str, tensors: Iterable[object], error: type[Exception] = TypeError) -> None:
    """Raises unless all are xla tensors. `name` is the public function's, for the message."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise error(f"{name} takes xla tensors, but got {type(tensor).__name__}.")
        if tensor.device.type != "xla":
            raise error(
                f"{name} takes xla tensors, but got one on {tensor.device}. Use .to('xla')."
            )
