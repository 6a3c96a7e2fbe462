"""Fully sharded data parallelism, through SPMD sharding annotations."""

from torch_xlaplugin._distributed.full_sharding import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
