"""DLPack export of xla tensors.

A consumer may write to what it is given, but a device buffer can be the value of several tensors,
and the next step may reuse it. So an export is always a copy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import DLDeviceType

from torch_xlaplugin._executor import client, executor, transfers
from torch_xlaplugin._lowering.specs import JAX_DTYPES

_HOST = (DLDeviceType.kDLCPU, 0)


def _device() -> tuple[DLDeviceType, int]:
    """DLPack has no name for a TPU, whose tensors are exported from the host."""
    if client.platform_of(client.device()) == "CUDA":
        return DLDeviceType.kDLCUDA, client.device().local_hardware_id
    return _HOST


def _device_copy(tensor: torch.Tensor) -> jax.Array:
    if tensor.dtype not in JAX_DTYPES:
        raise BufferError(f"Can't export an xla tensor of {tensor.dtype}")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    buffer = executor.buffer_of(dense)
    if isinstance(buffer, jax.Array) and len(buffer.sharding.device_set) > 1:
        buffer = transfers.fetch(buffer, tuple(dense.shape))
    with jax.enable_x64(True):
        return jnp.copy(jax.device_put(buffer, client.device()))


def _export(
    tensor: torch.Tensor,
    *,
    stream: Any = -1,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if copy is False:
        raise BufferError(
            "An xla tensor cannot share its memory: export it with copy=None or True."
        )
    if tuple(dl_device or _device()) == _HOST:
        return tensor.cpu().resolve_conj().resolve_neg().__dlpack__(max_version=max_version)
    # The copy is finished, so the consumer's stream has nothing to wait for.
    finished: Any = _device_copy(tensor).block_until_ready()
    return finished.__dlpack__(max_version=max_version, dl_device=dl_device)


def register() -> None:
    """torch's own methods would import torch_xla, and its `to_dlpack` would export a pointer."""
    export, device, to_dlpack = (
        torch.Tensor.__dlpack__,
        torch.Tensor.__dlpack_device__,
        torch.to_dlpack,
    )

    @functools.wraps(export)
    def export_any(self: torch.Tensor, **options: Any) -> Any:
        return (_export if self.device.type == "xla" else export)(self, **options)

    @functools.wraps(device)
    def device_of_any(self: torch.Tensor) -> Any:
        return _device() if self.device.type == "xla" else device(self)

    @functools.wraps(to_dlpack)
    def any_to_dlpack(data: torch.Tensor, **options: Any) -> Any:
        if isinstance(data, torch.Tensor) and data.device.type == "xla":
            return _export(data.detach(), **options)
        return to_dlpack(data, **options)

    torch.Tensor.__dlpack__ = export_any  # type: ignore[method-assign]
    torch.Tensor.__dlpack_device__ = device_of_any  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = any_to_dlpack  # type: ignore[assignment]
