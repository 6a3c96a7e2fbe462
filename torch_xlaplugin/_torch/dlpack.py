"""DLPack, to and from xla tensors.

A device buffer never changes, and can be the value of several tensors. So memory is shared only
with those who do not write to it: a consumer that asks with `copy=False`, and JAX's arrays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.dlpack import DLDeviceType

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES, TORCH_DTYPES
from torch_xlaplugin._runtime import client, placements, transfers
from torch_xlaplugin._runtime.platforms.base import HOST_MEMORY


def _own_memory() -> tuple[DLDeviceType, int] | None:
    return client.platform().dlpack_device(client.device())


def _device() -> tuple[DLDeviceType, int]:
    """DLPack has no name for a TPU's memory, so those tensors are exported from the host."""
    return _own_memory() or HOST_MEMORY


def _device_copy(tensor: torch.Tensor) -> jax.Array:
    if tensor.dtype not in JAX_DTYPES:
        raise BufferError(f"Can't export an xla tensor of {tensor.dtype}")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    buffer = executor.buffer_of(dense)
    if isinstance(buffer, jax.Array) and len(buffer.sharding.device_set) > 1:
        buffer = transfers.fetch(buffer, tuple(dense.shape))
    with jax.enable_x64(True):
        return jnp.copy(jax.device_put(buffer, client.device()))


def _shared(tensor: torch.Tensor, dl_device: tuple[int, int] | None) -> Any:
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    is_plain = is_whole and not (tensor.is_conj() or tensor.is_neg()) and tensor.dtype in JAX_DTYPES
    is_here = tuple(dl_device or _device()) == _own_memory()
    if not (is_plain and is_here) or placements.is_sharded():
        raise BufferError(
            "Only a contiguous xla tensor that is all of its storage can share its memory, on its "
            "own CPU or GPU. Export this one with copy=None or True."
        )
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    buffer = executor.buffer_of(dense)
    _C.lend(dense)
    with jax.enable_x64(True):
        return jax.device_put(buffer, client.device()).block_until_ready()


def take(array: Any) -> torch.Tensor:
    is_ours = isinstance(array, jax.Array) and array.devices() == {client.device()}
    if not (is_ours and array.dtype in TORCH_DTYPES and array.size) or placements.is_sharded():
        return torch.from_dlpack(array).to("xla")
    tensor = torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device="xla")
    _C.assign(tensor, array.block_until_ready())
    _C.lend(tensor)
    return tensor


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
        return _shared(tensor, dl_device).__dlpack__(max_version=max_version, dl_device=dl_device)
    if tuple(dl_device or _device()) == HOST_MEMORY:
        return tensor.cpu().resolve_conj().resolve_neg().__dlpack__(max_version=max_version)
    # The copy is finished, so the consumer's stream has nothing to wait for.
    finished: Any = _device_copy(tensor).block_until_ready()
    return finished.__dlpack__(max_version=max_version, dl_device=dl_device)


def export(theirs: Callable[..., Any], tensor: torch.Tensor, **options: Any) -> Any:
    return (_export if tensor.device.type == "xla" else theirs)(tensor, **options)


def device_of(theirs: Callable[..., Any], tensor: torch.Tensor) -> Any:
    return _device() if tensor.device.type == "xla" else theirs(tensor)


def to_capsule(theirs: Callable[..., Any], data: torch.Tensor, **options: Any) -> Any:
    if isinstance(data, torch.Tensor) and data.device.type == "xla":
        return _export(data.detach(), **options)
    return theirs(data, **options)
