"""Moves arrays between host and device, and accounts for it."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from torch_xlaplugin._base import events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._runtime import client, errors, peers, placements

_LARGE_BYTES = 1 << 20
_UPLOAD = "TransferToDeviceTime", "OutboundData", events.Kind.UPLOAD
_DOWNLOAD = "TransferFromDeviceTime", "InboundData", events.Kind.DOWNLOAD


def _account(time: str, volume: str, kind: events.Kind, start: int, array: np.ndarray) -> None:
    statistics.sample(time, events.now() - start)
    statistics.sample(volume, array.nbytes)
    if events.listeners:
        events.emit(kind, start)


def _require_room(count: int) -> None:
    """Not every allocator holds itself to the limit that the user has set."""
    free = client.platform().shortage(client.device(), count) if count >= _LARGE_BYTES else None
    if free is not None:
        raise MemoryError(f"An upload needs {count:,} bytes, and {free:,} are free.")


def upload(snapshot: np.ndarray, placement: int = 0, counts: bool = True) -> jax.Array:
    start = events.now()
    mark = placements.TABLE[placement]
    spec = mark.spec if mark and mark.shape == snapshot.shape else ()
    try:
        with jax.enable_x64(True):
            if placements.is_sharded():
                buffer = placements.put(snapshot, spec)
            else:
                _require_room(snapshot.nbytes)
                buffer = client.platform().to_device(snapshot, client.device())
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        raise errors.translated(error) from error
    if counts:
        _account(*_UPLOAD, start, snapshot)
    return buffer


def lock_pages(address: int, size: int) -> bool:
    """If it fails, as it does past the system's limit, XLA stages the transfers as usual."""
    try:
        client.platform().lock_pages(client.device(), address, size)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def unlock_pages(address: int) -> bool:
    try:
        client.platform().unlock_pages(client.device(), address)
    except jax.errors.JaxRuntimeError:  # They were locked for a client that SPMD has replaced.
        return False
    return True


def send(snapshot: np.ndarray) -> np.ndarray:
    """For an array that travels as an argument of a run, whose time then includes the copy."""
    if not _C.is_tracing():
        _account(*_UPLOAD, events.now(), snapshot)
    return snapshot


def _is_spread(buffer: jax.Array) -> bool:
    return not (buffer.is_fully_addressable or buffer.is_fully_replicated)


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
    if isinstance(buffer, jax.Array) and _is_spread(buffer):
        buffer = _gathered(buffer)
    array = client.platform().to_host(buffer)
    if array.shape != shape:
        array = array[tuple(map(slice, shape))].copy()  # Without the padding of uneven shards.
    _account(*_DOWNLOAD, start, array)
    return array


def fetch_alone(buffer: jax.Array | np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """None if other processes would have to take part."""
    is_spread = isinstance(buffer, jax.Array) and _is_spread(buffer)
    return None if is_spread else fetch(buffer, shape)
