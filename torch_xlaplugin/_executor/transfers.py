"""Moves arrays between host and device, and accounts for it."""

import time

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from torch_xlaplugin._distributed import peers
from torch_xlaplugin._executor import client, errors, placements, statistics
from torch_xlaplugin._extension import _C


def _account(direction: str, volume: str, start: int, array: np.ndarray) -> None:
    statistics.sample(direction, time.perf_counter_ns() - start)
    statistics.sample(volume, array.nbytes)


def upload(snapshot: np.ndarray, placement: int = 0) -> jax.Array:
    start = time.perf_counter_ns()
    mark = placements.TABLE[placement]
    spec = mark.spec if mark and mark.shape == snapshot.shape else ()
    try:
        with jax.enable_x64(True):
            if placements.is_sharded():
                buffer = placements.put(snapshot, spec)
            else:
                buffer = jax.device_put(snapshot, client.device())
    except jax.errors.JaxRuntimeError as error:
        raise errors.translated(error) from error
    _account("TransferToDeviceTime", "OutboundData", start, snapshot)
    return buffer


def send(snapshot: np.ndarray) -> np.ndarray:
    """For an array that travels as an argument of a run, whose time then includes the copy."""
    if not _C.is_capturing():
        _account("TransferToDeviceTime", "OutboundData", time.perf_counter_ns(), snapshot)
    return snapshot


def _gathered(buffer: jax.Array) -> jax.Array:
    """Other processes hold some of the shards, and must be reading the same tensor."""
    if not peers.all_agree(repr(("read", buffer.shape, buffer.dtype))):
        raise RuntimeError("All the processes of an SPMD job must read a sharded tensor together.")
    assert isinstance(buffer.sharding, NamedSharding)
    with jax.enable_x64(True):
        return jax.device_put(buffer, NamedSharding(buffer.sharding.mesh, PartitionSpec()))


def fetch(buffer: jax.Array | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """On CPU this is the buffer's own memory, which is not donated while the array lives."""
    start = time.perf_counter_ns()
    if isinstance(buffer, jax.Array) and not (
        buffer.is_fully_addressable or buffer.is_fully_replicated
    ):
        buffer = _gathered(buffer)
    array = np.asarray(buffer, order="C")
    if array.shape != shape:
        array = array[tuple(map(slice, shape))].copy()  # Without the padding of uneven shards.
    _account("TransferFromDeviceTime", "InboundData", start, array)
    return array
