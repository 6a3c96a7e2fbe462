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
    """Checks a large upload against the user's memory limit, which not every allocator enforces."""
    free = (
        client.platform().free_if_too_little(client.device(), count)
        if count >= _LARGE_BYTES
        else None
    )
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
    """Pins host memory. If that fails, as past the system's limit, XLA stages the transfers."""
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
    """Counts the upload of an array that is passed to a run, whose time includes the copy."""
    if not _C.is_tracing():
        _account(*_UPLOAD, events.now(), snapshot)
    return snapshot


def _needs_peers(buffer: jax.Array) -> bool:
    return not (buffer.is_fully_addressable or buffer.is_fully_replicated)


def _gathered(buffer: jax.Array) -> jax.Array:
    """Replicates an array with shards in other processes, which must be reading it too."""
    if not peers.all_agree(repr(("read", buffer.shape, buffer.dtype))):
        raise RuntimeError("All the processes of an SPMD job must read a sharded tensor together.")
    assert isinstance(buffer.sharding, NamedSharding)
    with jax.enable_x64(True):
        return jax.device_put(buffer, NamedSharding(buffer.sharding.mesh, PartitionSpec()))


def fetch(buffer: jax.Array | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Downloads a buffer. On the CPU this is a view, which prevents donation while it lives."""
    start = events.now()
    if isinstance(buffer, jax.Array) and _needs_peers(buffer):
        buffer = _gathered(buffer)
    array = client.platform().to_host(buffer)
    if array.shape != shape:
        array = array[tuple(map(slice, shape))].copy()  # Without the padding of uneven shards.
    if isinstance(buffer, jax.Array) or client.platform().is_host or not _C.interprets():
        _account(*_DOWNLOAD, start, array)
    return array


def fetch_alone(buffer: jax.Array | np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Like `fetch`, but returns None if other processes would have to take part."""
    return None if isinstance(buffer, jax.Array) and _needs_peers(buffer) else fetch(buffer, shape)
