"""The parts of a sharded tensor that this process holds, as CPU tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_xlaplugin._distributed import marks
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.arrays import as_numpy
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES
from torch_xlaplugin._runtime import client, placements, transfers, world
from torch_xlaplugin._runtime.placements import Window


class Place(NamedTuple):
    device: Any
    window: Window  # Without padding, so the last ones along a dimension may be short or empty.
    replica: int  # How many devices with lower numbers hold the same window.


def corner(window: Window) -> tuple[int, ...]:
    return tuple(part.start for part in window)


def extent(window: Window) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in window)


def local_places(shape: Sequence[int], spec: Spec) -> list[Place]:
    by_device = placements.sharding_of(spec).devices_indices_map(placements.padded(shape, spec))
    indices = [by_device[device] for device in client.devices()]
    return [
        Place(device, placements.unpadded(index, shape), indices[:number].count(index))
        for number, (device, index) in enumerate(zip(client.devices(), indices, strict=True))
        if device.process_index == client.device().process_index
    ]


def buffers(tensor: torch.Tensor, spec: Spec) -> dict[Any, jax.Array]:
    """Computes the padded shard on each local device. The next step may reuse their memory."""
    with torch.no_grad():
        copy = torch.empty_like(tensor).copy_(tensor)
    marks.mark(copy, spec)
    array = executor.buffer_of(copy) if copy.numel() else placements.put(as_numpy(copy.cpu()), spec)
    assert isinstance(array, jax.Array)
    if placements.is_sharded() and not placements.is_current(array.sharding):
        array = placements.moved(array)
    return {shard.device: shard.data for shard in array.addressable_shards}


def to_host(buffer: jax.Array) -> torch.Tensor:
    copy = torch.empty(buffer.shape, dtype=TORCH_DTYPES[buffer.dtype], device="cpu")
    as_numpy(copy)[...] = transfers.fetch(buffer, buffer.shape)
    return copy


def write(tensor: torch.Tensor, spec: Spec, read: Callable[[Window], torch.Tensor]) -> None:
    """Sets `tensor` from the values that `read` returns for each window of this process."""

    def snapshot(window: Window) -> np.ndarray:
        copy = torch.empty(extent(window), dtype=tensor.dtype, device="cpu")
        if copy.numel():
            copy.copy_(read(window).detach())
        return transfers.send(as_numpy(copy))

    marks.assign(tensor, placements.assemble(tensor.shape, spec, snapshot), spec)


def from_local_rows(rows: torch.Tensor, spec: Spec) -> torch.Tensor:
    """The tensor whose first dimension is made of the `rows` of all the processes."""
    processes = world.current().size
    shape = (len(rows) * processes, *rows.shape[1:])
    parts = sharding.tiles(spec, placements.factors(), len(shape))[0]
    starts = sorted({place.window[0].start for place in local_places(shape, spec)})
    if shape[0] % parts or len(starts) * processes != parts:
        raise ValueError(
            f"With minibatch=True, each of the {processes} processes must have its own parts of "
            f"the first dimension, and rows that divide among them. This one has {len(starts)} of "
            f"the {parts} parts, and {len(rows)} rows."
        )
    blocks = dict(zip(starts, rows.chunk(len(starts)), strict=True))
    tensor = torch.empty(shape, dtype=rows.dtype, device="xla")
    write(tensor, spec, lambda window: blocks[window[0].start][(slice(None), *window[1:])])
    return tensor


def describe(spec: Spec | None, rank: int) -> str:
    """Formats a spec as XLA prints a sharding, with the devices listed in full."""
    if not spec:
        return "" if spec is None else "{replicated}"
    factors = placements.factors()
    used = [factor for axes in spec for factor in axes]
    spare = [factor for factor in range(len(factors)) if factor not in used]
    tiles = sharding.tiles(spec, factors, rank)
    tiles += sharding.tiles((tuple(spare),), factors, 1) if spare else []
    devices = np.reshape(placements.order(), factors).transpose(used + spare).ravel()
    text = f"devices=[{','.join(map(str, tiles))}]{','.join(map(str, devices))}"
    return f"{{{text}{' last_tile_dim_replicate' if spare else ''}}}"
