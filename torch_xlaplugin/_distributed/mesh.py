"""A mesh of devices, and what a partition spec on it means."""

import math
import numbers
import types
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._runtime import client, placements

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]


class Mesh:
    """All the devices of the job, by number, arranged in a grid whose axes may have names."""

    def __init__(
        self,
        device_ids: Sequence[int] | np.ndarray,
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.device_ids = np.array(device_ids).ravel()
        self.mesh_shape = tuple(mesh_shape)
        self.axis_names = None if axis_names is None else tuple(axis_names)
        self._check()

        # Each axis takes its prime factors from those of the mesh that programs run on.
        unused: list[int | None] = list(placements.factors())
        self._factors: list[list[int]] = []
        for size in self.mesh_shape:
            self._factors.append([])
            for prime in placements.primes(size):
                self._factors[-1].append(unused.index(prime))
                unused[unused.index(prime)] = None
        taken = [factor for axis in self._factors for factor in axis]
        grid = self.device_ids.reshape([placements.factors()[factor] for factor in taken])
        self._order = tuple(grid.transpose(np.argsort(taken).tolist()).ravel().tolist())

    def _check(self) -> None:
        count, shape, names = client.device_count(), self.mesh_shape, self.axis_names
        if not all(isinstance(size, numbers.Integral) and size > 0 for size in shape):
            raise ValueError(f"The sizes of a mesh are positive integers, but got {shape}.")
        if math.prod(shape) != count:
            is_host = client.platform().hardware.is_host
            advice = " Set CPU_NUM_DEVICES to have more." if is_host else ""
            raise ValueError(
                f"A mesh of shape {shape} needs {math.prod(shape)} devices, but there are {count}, "
                f"and a mesh has them all.{advice if math.prod(shape) > count else ''}"
            )
        if sorted(self.device_ids.tolist()) != list(range(count)):
            raise ValueError(
                f"device_ids must have each number from 0 to {count - 1} once, but is "
                f"{self.device_ids.tolist()}."
            )
        if names is not None and not len(names) == len(set(names)) == len(shape):
            raise ValueError(
                f"A mesh of shape {shape} needs {len(shape)} different axis names, but got {names}."
            )

    def __repr__(self) -> str:
        return f"Mesh({self.device_ids.tolist()}, {self.mesh_shape}, {self.axis_names})"

    def size(self) -> int:
        """The number of devices."""
        return len(self.device_ids)

    def shape(self) -> OrderedDict[Axis, int]:
        """The size of each axis, by name if the axes have names."""
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> np.ndarray:
        """The device numbers, as an array of the mesh's shape."""
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        """The index of the axis `name`, or None if there is no such axis."""
        return self.axis_names.index(name) if self.axis_names and name in self.axis_names else None

    def _index(self, axis: Any) -> int:
        index = self.get_axis_name_idx(axis) if isinstance(axis, str) else axis
        if not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(self.mesh_shape):
            raise ValueError(
                f"{axis!r} is not an axis of the mesh, which has {dict(self.shape())}."
            )
        return int(index)

    def _spec(self, partition_spec: PartitionSpec) -> Spec:
        if not isinstance(partition_spec, tuple | list):
            raise TypeError(
                "A partition spec is a tuple with an entry for each dimension, such as "
                f"('data', None), but got {partition_spec!r}."
            )
        dims = [
            [] if entry is None else entry if isinstance(entry, tuple | list) else [entry]
            for entry in partition_spec
        ]
        indices = [[self._index(axis) for axis in axes] for axes in dims]
        used = [index for axes in indices for index in axes]
        if len(set(used)) != len(used):
            raise ValueError(f"The partition spec {partition_spec} uses an axis of the mesh twice.")
        return sharding.normalized(
            [[f for i in axes for f in self._factors[i]] for axes in indices]
        )

    def _activate(self) -> None:
        """Makes programs use this mesh's order of the devices. A program can have only one."""
        if not placements.is_spmd():
            raise RuntimeError("Sharding needs SPMD. Call runtime.use_spmd() first.")
        if placements.order() != self._order:
            executor.synchronize()
            placements.set_order(self._order)


class HybridMesh(Mesh):
    """A mesh whose axes span `ici_mesh_shape` within a host, times `dcn_mesh_shape` across hosts.

    It groups the devices by consecutive numbers, not by their real hosts or a TPU's wiring.
    """

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner = tuple(ici_mesh_shape)
        outer = (1,) * len(inner) if dcn_mesh_shape is None else tuple(dcn_mesh_shape)
        if len(inner) != len(outer):
            raise ValueError(f"The shapes {inner} and {outer} need the same number of axes.")
        grid = np.arange(math.prod(outer + inner)).reshape(outer + inner)
        paired = [axis for first in range(len(inner)) for axis in (first, len(inner) + first)]
        super().__init__(
            grid.transpose(paired), [a * b for a, b in zip(inner, outer, strict=True)], axis_names
        )


_defaults = types.SimpleNamespace(mesh=None)


def set_global_mesh(mesh: Mesh | None) -> None:
    """Sets the default mesh of `SpmdFullyShardedDataParallel` and of manual sharding."""
    _defaults.mesh = mesh


def get_global_mesh() -> Mesh | None:
    """The mesh that was given to `set_global_mesh`, or None."""
    return _defaults.mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    """A mesh with all the devices along one axis."""
    count = client.device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
