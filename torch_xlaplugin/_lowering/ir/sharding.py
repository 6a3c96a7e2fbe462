"""How a value is split over devices.

Every user's mesh is expressed on one mesh, whose axes are the prime factors of the device count.
So values marked on meshes of different shapes meet in one program, and XLA relates them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

# For each dimension, the factors that split it, by index. Unsplit dimensions at the end are left
# out, so that equal shardings are equal tuples and a replicated value has ().
Spec = tuple[tuple[int, ...], ...]


def normalized(dims: Sequence[Sequence[int]]) -> Spec:
    split = [dim for dim, axes in enumerate(dims) if axes]
    return tuple(tuple(axes) for axes in dims[: max(split, default=-1) + 1])


def axis_names(factors: Sequence[int]) -> tuple[str, ...]:
    return tuple(map(str, range(len(factors))))


def abstract_mesh(factors: Sequence[int]) -> AbstractMesh:
    return AbstractMesh(tuple(factors), axis_names(factors), (AxisType.Auto,) * len(factors))


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(tuple(map(str, axes)) or None for axes in spec))


def tiles(spec: Spec, factors: Sequence[int], rank: int) -> list[int]:
    """Into how many parts each dimension is split."""
    return [math.prod(factors[axis] for axis in axes) for axes in spec] + [1] * (rank - len(spec))


def constrained(x: Array, spec: Spec, factors: Sequence[int]) -> Array:
    if not factors:
        return x
    mesh = abstract_mesh(factors)
    return lax.with_sharding_constraint(x, NamedSharding(mesh, partition_spec(spec)))


def on_each_device(
    function: Callable[..., Any], factors: Sequence[int], ins: Any = None, outs: Any = None
) -> Callable[..., Any]:
    if not factors:
        return function
    ins, outs = (PartitionSpec() if specs is None else specs for specs in (ins, outs))
    mesh = abstract_mesh(factors)
    return jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
