"""torch_xla's older FSDP, with a process for each device."""

from torch_xlaplugin._compat.checkpointing import checkpoint_module
from torch_xlaplugin._compat.sharded_ranks import (
    XlaFullyShardedDataParallel,
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
]
