"""Fully sharded data parallelism, as marks on a model."""

from torch_xlaplugin._distributed.full_sharding import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
