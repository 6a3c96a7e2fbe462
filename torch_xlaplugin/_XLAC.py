"""The functions of torch_xla's extension module that scripts and libraries call."""

import torch

from torch_xlaplugin._distributed import marks as _marks
from torch_xlaplugin._distributed import shards as _shards
from torch_xlaplugin._lowering.ir.arrays import require_xla as _require_xla

__all__ = ["_get_xla_sharding_spec", "_xla_get_tensor_id"]


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    """The sharding in XLA's notation, as in "{devices=[2,2]0,1,2,3}", or "" if it has none."""
    _require_xla("_get_xla_sharding_spec", [tensor])
    return _shards.describe(_marks.spec_of(tensor), tensor.ndim)


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors that share a storage."""
    return tensor.untyped_storage().data_ptr()
