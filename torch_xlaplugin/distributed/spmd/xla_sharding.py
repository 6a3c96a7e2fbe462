"""Marks that say how tensors are split over a mesh. XLA's partitioner does the rest."""

from torch_xlaplugin._compat.checkpointing import apply_backward_optimization_barrier
from torch_xlaplugin._distributed.mesh import (
    HybridMesh,
    Mesh,
    get_1d_mesh,
    get_global_mesh,
    set_global_mesh,
)
from torch_xlaplugin._distributed.mesh import PartitionSpec as PartitionSpec
from torch_xlaplugin._distributed.sharded_tensor import XLAShard, XLAShardedTensor
from torch_xlaplugin._distributed.spmd import (
    ShardingSpec,
    clear_sharding,
    disable_manual_sharding,
    enable_manual_sharding,
    mark_sharding,
    unwrap_sharded_tensor,
    wrap_as_sharded_tensor,
)

__all__ = [
    "HybridMesh",
    "Mesh",
    "ShardingSpec",
    "XLAShard",
    "XLAShardedTensor",
    "apply_backward_optimization_barrier",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
]

mark_sharding_with_gradients = mark_sharding
