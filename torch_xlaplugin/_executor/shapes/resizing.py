"""Changes the padding of a value that passes between programs."""

import collections
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from torch_xlaplugin._base import statistics
from torch_xlaplugin._runtime import placements, transfers

Shape = tuple[int, ...]

# A trip through the host waits for the device, but takes less time than a compile. A resize that
# keeps coming back gets a program.
_MAX_BYTES_BY_HOST = 32 << 20
_MAX_TRIPS = 256
_MAX_REMEMBERED = 1 << 10
_trips: collections.Counter[tuple[Shape, Shape]] = collections.Counter()


def _on_host(array: np.ndarray, shape: Shape, wanted: Shape) -> np.ndarray:
    if not any(array.strides):  # A dry run's zeros take no memory.
        return np.broadcast_to(array.flat[0], wanted)
    made, real = np.zeros(wanted, array.dtype), tuple(map(slice, shape))
    made[real] = array[real]
    return made


@functools.lru_cache(maxsize=64)
def _program(spec: jax.ShapeDtypeStruct, wanted: Shape) -> Any:
    statistics.count("UncachedCompile")
    edges = [(0, new - old, 0) for new, old in zip(wanted, spec.shape, strict=True)]
    resize = jax.jit(
        lambda x: lax.pad(x, np.zeros((), x.dtype), edges), out_shardings=spec.sharding
    )
    return resize.lower(spec).compile()


def resized(array: jax.Array | np.ndarray, shape: Shape, wanted: Shape) -> jax.Array | np.ndarray:
    """`array` starts with a value of `shape`. So does the result, which has the shape `wanted`."""
    if array.shape == wanted:
        return array
    if isinstance(array, np.ndarray):
        return _on_host(array, shape, wanted)
    if array.is_deleted():  # A run has taken it, and failed.
        return array
    statistics.count("ResizedBuffer")
    if placements.is_sharded():
        spec = placements.spec_of(array.sharding)
        wanted = (
            placements.padded(wanted, spec) if placements.is_current(array.sharding) else wanted
        )
    else:
        array, spec = array.addressable_data(0), ()
    if len(_trips) >= _MAX_REMEMBERED:
        _trips.clear()
    _trips[array.shape, wanted] += 1
    is_rare = _trips[array.shape, wanted] <= _MAX_TRIPS
    with jax.enable_x64(True):
        if is_rare and array.nbytes <= _MAX_BYTES_BY_HOST and array.is_fully_addressable:
            made = _on_host(transfers.fetch(array, array.shape), shape, wanted)
            return placements.put(made, spec) if placements.is_sharded() else transfers.upload(made)
        like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        return _program(like, wanted)(array)
