"""What full sharding by `SpmdFullyShardedDataParallel` uses of torch_xla's older FSDP."""

import functools
from typing import Any, NoReturn, TypeVar

from torch import nn

from torch_xlaplugin.utils.checkpoint import checkpoint as _checkpoint

__all__ = ["XlaFullyShardedDataParallel", "checkpoint_module"]

_Module = TypeVar("_Module", bound=nn.Module)


def checkpoint_module(module: _Module) -> _Module:
    """Makes `module` recompute its activations in backward, and returns it."""
    module.forward = functools.partial(_checkpoint, module.forward)
    return module


class XlaFullyShardedDataParallel:
    """Not provided. transformers imports the name before it chooses which FSDP to use."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "torch_xla has XlaFullyShardedDataParallel, but torch_xlaplugin does not. Use "
            "experimental.spmd_fully_sharded_data_parallel.SpmdFullyShardedDataParallel, which is "
            "`xla_fsdp_v2` in transformers. See docs/guide/libraries.md."
        )
