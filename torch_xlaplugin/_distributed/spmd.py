"""Marks that say how tensors are split over a mesh. XLA's partitioner does the rest."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_xlaplugin._distributed import marks, shards
from torch_xlaplugin._distributed.mesh import Mesh, PartitionSpec, get_global_mesh
from torch_xlaplugin._distributed.sharded_tensor import XLAShardedTensor
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.arrays import require_xla
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._lowering.spmd import constraints
from torch_xlaplugin._runtime import placements, world


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    """The `global_tensor` of an `XLAShardedTensor`. Any other tensor is returned as it is."""
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_as_sharded_tensor(t: torch.Tensor) -> XLAShardedTensor:
    """An alias of an xla tensor that gives access to its shards. Its sharding does not change."""
    return t if isinstance(t, XLAShardedTensor) else XLAShardedTensor(_on_device(t))


def _on_device(t: Any) -> torch.Tensor:
    require_xla("Sharding", [t])
    return unwrap_sharded_tensor(t)


def _resolve(mesh: Mesh, partition_spec: PartitionSpec, shape: torch.Size | None = None) -> Spec:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"Sharding takes a Mesh, but got {type(mesh).__name__}.")
    spec = mesh._spec(partition_spec)
    if shape is not None and len(partition_spec) != len(shape):
        raise ValueError(
            f"The partition spec {partition_spec} has {len(partition_spec)} entries, but the "
            f"tensor of shape {list(shape)} has {len(shape)} dimensions."
        )
    return spec


@torch.compiler.disable
def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Splits `t` over the mesh, in place and from now on. Its values stay as they are.

    `partition_spec` has an entry for each dimension: an axis of the mesh by name or number, a tuple
    of axes, or None to leave it whole. The gradient and optimizer state are split likewise.
    """
    tensor = _on_device(t)
    spec = _resolve(mesh, partition_spec, tensor.shape)
    mesh._activate()
    marks.mark(tensor, spec)
    marks.pass_to_gradient(tensor, spec)
    marked = XLAShardedTensor(tensor)
    marked.mesh_shape, marked.partition_spec = mesh.mesh_shape, tuple(partition_spec)
    marked._marked_with = spec
    return marked


@torch.compiler.disable
def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Removes the sharding mark of `t`, and gives every device the whole tensor."""
    tensor = _on_device(t)
    marks.clear(tensor)
    return tensor


def _on_shards(
    operator: Any, t: torch.Tensor, partition_spec: PartitionSpec, mesh: Mesh | None
) -> Any:
    if not (mesh := mesh or get_global_mesh()):
        raise ValueError("Manual sharding needs a mesh. Pass one, or call set_global_mesh.")
    tensor = _on_device(t).detach()
    spec, factors = _resolve(mesh, partition_spec, tensor.shape), placements.factors()
    mesh._activate()
    tiles = sharding.tiles(spec, factors, tensor.ndim)
    if operator is constraints.TO_SHARD and any(map(int.__mod__, tensor.shape, tiles)):
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} does not divide into {tiles} shards."
        )
    return operator(tensor, factors, json.dumps(spec)), tiles


@torch.compiler.disable
def enable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """A tensor that is, on each device, that device's shard of `t`. No gradient passes."""
    return XLAShardedTensor(_on_shards(constraints.TO_SHARD, t, partition_spec, mesh)[0])


@torch.compiler.disable
def disable_manual_sharding(
    t: torch.Tensor,
    partition_spec: PartitionSpec,
    full_shape: Sequence[int],
    *,
    mesh: Mesh | None = None,
) -> XLAShardedTensor:
    """Undoes `enable_manual_sharding`: joins each device's `t` into a tensor of `full_shape`."""
    whole, tiles = _on_shards(constraints.FROM_SHARDS, t, partition_spec, mesh)
    if whole.shape != tuple(full_shape):
        raise ValueError(
            f"{tiles} shards of shape {list(t.shape)} are not of shape {list(full_shape)}."
        )
    return XLAShardedTensor(whole)


@dataclass
class ShardingSpec:
    """A mesh and a partition spec, for the batches of a loader.

    With `minibatch`, each process loads only its own part of the first dimension.
    """

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        _resolve(self.mesh, self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        """Whether `t` has a dimension for each entry of the partition spec."""
        return t.ndim == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        """Calls `mark_sharding` on `t`."""
        mark_sharding(t, self.mesh, self.partition_spec)

    def _send(self, host: torch.Tensor) -> torch.Tensor:
        spec = _resolve(self.mesh, self.partition_spec, host.shape)
        self.mesh._activate()
        if self.minibatch and world.current().size > 1:
            return shards.from_local_rows(host, spec)
        tensor = host.to("xla")
        self.apply(tensor)
        return tensor
