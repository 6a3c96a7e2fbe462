"""What `mark_sharding` gives: the same tensor, with a way to its shards."""

from torch_xlaplugin._distributed.sharded_tensor import XLAShard, XLAShardedTensor

__all__ = ["XLAShard", "XLAShardedTensor"]
