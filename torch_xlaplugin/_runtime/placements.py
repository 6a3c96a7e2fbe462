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


class Placement(NamedTuple):
    """The mark of a storage: the spec of the tensor that covers it in this layout."""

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
    # With it, JAX 0.11's partitioner aborts when a value moves between 2x3 and 3x2 tiles. XLA reads
    # it once, and not from a compile's options. Without dashes, XLA_FLAGS names a file.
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
    """Arrays that lie in another order are moved when a program next needs them."""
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


def windows(shape: Sequence[int], spec: Spec) -> dict[Any, tuple[slice, ...]]:
    """The part of the padded array that each device holds."""
    stored = padded(shape, spec)
    return {
        device: tuple(slice(*s.indices(size)[:2]) for s, size in zip(index, stored, strict=True))
        for device, index in sharding_of(spec).devices_indices_map(stored).items()
    }


def assemble(
    shape: Sequence[int], spec: Spec, piece: Callable[[tuple[slice, ...]], np.ndarray]
) -> jax.Array:
    """`piece(window)` gives the host's values for a window of this process, less any padding."""
    stored = padded(shape, spec)
    wanted = sharding_of(spec).shard_shape(stored)

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        bounds = zip(index or (), shape, strict=True)
        values = np.asarray(piece(tuple(slice(*s.indices(size)[:2]) for s, size in bounds)))
        if values.shape == wanted:
            return values
        return np.pad(values, [(0, a - b) for a, b in zip(wanted, values.shape, strict=True)])

    with jax.enable_x64(True):
        return jax.make_array_from_callback(stored, sharding_of(spec), shard)


def put(values: np.ndarray, spec: Spec) -> jax.Array:
    """Each device gets its own part of the host's array, and no more."""
    return assemble(values.shape, spec, values.__getitem__)


def moved(array: jax.Array) -> jax.Array:
    """An array from before SPMD, or from another order of the devices, on the present mesh."""
    if array.is_fully_replicated:
        return put(np.asarray(array), ())
    return jax.device_put(array, sharding_of(spec_of(array.sharding)))
