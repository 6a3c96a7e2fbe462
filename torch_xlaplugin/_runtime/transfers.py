"""Moves arrays between host and device, and accounts for it."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from torch_xlaplugin._base import events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._runtime import client, errors, peers, placements

_UPLOAD = "TransferToDeviceTime", "OutboundData", events.Kind.UPLOAD
_DOWNLOAD = "TransferFromDeviceTime", "InboundData", events.Kind.DOWNLOAD


def _account(time: str, volume: str, kind: events.Kind, start: int, array: np.ndarray) -> None:
    statistics.sample(time, events.now() - start)
    statistics.sample(volume, array.nbytes)
    if events.listeners:
        events.emit(kind, start)


def upload(snapshot: np.ndarray, placement: int = 0, counts: bool = True) -> jax.Array:
    start = events.now()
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
    if counts:
        _account(*_UPLOAD, start, snapshot)
    return buffer


def send(snapshot: np.ndarray) -> np.ndarray:
    """For an array that travels as an argument of a run, whose time then includes the copy."""
    if not _C.is_capturing():
        _account(*_UPLOAD, events.now(), snapshot)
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
    start = events.now()
    if isinstance(buffer, jax.Array) and not (
        buffer.is_fully_addressable or buffer.is_fully_replicated
    ):
        buffer = _gathered(buffer)
    array = np.asarray(buffer, order="C")
    if array.shape != shape:
        array = array[tuple(map(slice, shape))].copy()  # Without the padding of uneven shards.
    _account(*_DOWNLOAD, start, array)
    return array
