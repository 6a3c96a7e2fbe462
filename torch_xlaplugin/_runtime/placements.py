"""The SPMD device: one mesh of all the devices, and arrays that are spread over it.

JAX splits an array only evenly. A dimension that does not divide is stored with zeros at its end,
which is also how XLA's partitioner holds it, so that adding and removing them moves nothing.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import sympy
from jax.sharding import Mesh, NamedSharding

from torch_xlaplugin._base import settings
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._runtime import client

Window = tuple[slice, ...]  # The part of an array that one shard holds.


class Placement(NamedTuple):
    """A storage's sharding mark: the layout and the spec of the tensor that covers the storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    spec: Spec


# A cell holds an index into this list.
TABLE: list[Placement | None] = [None]


class _Spmd:
    is_on = False
    order: tuple[int, ...] | None = None


_spmd = _Spmd()


def use_spmd() -> None:
    # With this flag on, JAX 0.11's partitioner aborts when a value moves between 2x3 and 3x2 tiles.
    # XLA reads it once, and only from XLA_FLAGS, which names a file unless it starts with dashes.
    flag, given = "--xla_enable_hlo_sharding_v3", settings.text("XLA_FLAGS")
    if flag not in given and given[:2] in ("", "--"):
        os.environ["XLA_FLAGS"] = f"{given} {flag}=false".strip()
    client.open_all()
    _spmd.is_on = True
    _C.defer_uploads()


if settings.flag("XLA_USE_SPMD"):
    use_spmd()


def is_spmd() -> bool:
    return _spmd.is_on


@functools.cache
def index_of(placement: Placement) -> int:
    TABLE.append(placement)
    return TABLE.index(placement)


def primes(count: int) -> list[int]:
    return sympy.factorint(count, multiple=True)


@functools.cache
def factors() -> tuple[int, ...]:
    return tuple(primes(client.device_count()))


def is_sharded() -> bool:
    return _spmd.is_on and bool(factors())


def order() -> tuple[int, ...]:
    """The number of the device at each position of the mesh."""
    return _spmd.order or tuple(range(len(client.devices())))


def set_order(numbers: tuple[int, ...]) -> None:
    """Reorders the mesh's devices. Existing arrays are moved when a program next needs them."""
    _spmd.order = numbers
    for cached in (mesh, sharding_of, is_current):
        cached.cache_clear()


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices).reshape(factors()), sharding.axis_names(factors()))


@functools.cache
def mesh() -> Mesh:
    devices = client.devices()
    return mesh_of([devices[number] for number in order()])


@functools.cache
def sharding_of(spec: Spec) -> NamedSharding:
    return NamedSharding(mesh(), sharding.partition_spec(spec))


@functools.cache
def is_current(found: jax.sharding.Sharding) -> bool:
    return isinstance(found, NamedSharding) and found.mesh == mesh()


@functools.cache
def spec_of(found: jax.sharding.Sharding) -> Spec:
    if found.is_fully_replicated:
        return ()
    assert isinstance(found, NamedSharding)
    dims = [(axes,) if isinstance(axes, str) else axes or () for axes in found.spec]
    return sharding.normalized([list(map(int, axes)) for axes in dims])


def padded(shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
    tiles = sharding.tiles(spec, factors(), len(shape))
    return tuple(size + -size % parts for size, parts in zip(shape, tiles, strict=True))


def unpadded(index: Window, shape: Sequence[int]) -> Window:
    """Clips a shard's slices of the padded array to the real `shape`."""
    return tuple(slice(*s.indices(size)[:2]) for s, size in zip(index, shape, strict=True))


def assemble(shape: Sequence[int], spec: Spec, read: Callable[[Window], np.ndarray]) -> jax.Array:
    """Builds a sharded array. `read(window)` returns the unpadded values of a local shard."""
    stored = padded(shape, spec)
    wanted = sharding_of(spec).shard_shape(stored)

    def shard(index: Window | None) -> np.ndarray:
        values = np.asarray(read(unpadded(index or (), shape)))
        if values.shape == wanted:
            return values
        return np.pad(values, [(0, a - b) for a, b in zip(wanted, values.shape, strict=True)])

    with jax.enable_x64(True):
        return jax.make_array_from_callback(stored, sharding_of(spec), shard)


def put(values: np.ndarray, spec: Spec) -> jax.Array:
    """Uploads a host array, sending each device only its own shard."""
    return assemble(values.shape, spec, values.__getitem__)


def moved(array: jax.Array) -> jax.Array:
    """Moves an array from before SPMD, or from another device order, to the current mesh."""
    if array.is_fully_replicated:
        return put(np.asarray(array), ())
    return jax.device_put(array, sharding_of(spec_of(array.sharding)))
