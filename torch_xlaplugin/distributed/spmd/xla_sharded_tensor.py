"""What `mark_sharding` returns: an alias of the tensor, with access to its shards."""

from torch_xlaplugin._distributed.sharded_tensor import XLAShard, XLAShardedTensor

__all__ = ["XLAShard", "XLAShardedTensor"]
