"""Marks tensors with their sharding, and passes the marks on to gradients and optimizer state."""

import functools
import json

import jax
import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._lowering.spmd import constraints
from torch_xlaplugin._runtime import placements, transfers
from torch_xlaplugin._runtime.placements import Placement


def covers_storage(tensor: torch.Tensor) -> bool:
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_whole and is_plain and is_non_overlapping_and_dense_or_false(tensor)


def _index(tensor: torch.Tensor, spec: Spec) -> int:
    return placements.index_of(Placement(tuple(tensor.shape), tensor.stride(), spec))


def marked_spec(tensor: torch.Tensor) -> Spec | None:
    mark = placements.TABLE[_C.placement(tensor)]
    return mark.spec if mark and mark[:2] == (tensor.shape, tensor.stride()) else None


def spec_of(tensor: torch.Tensor) -> Spec | None:
    """The tensor's marked spec or, if it has no mark, the sharding that XLA chose for it."""
    if (spec := marked_spec(tensor)) is not None:
        return spec
    buffer = _C.peek(tensor)
    return placements.spec_of(buffer.sharding) or None if hasattr(buffer, "sharding") else None


def constrain(tensor: torch.Tensor, spec: Spec) -> None:
    """Records a sharding constraint in place, unseen by autograd. Expanded tensors are skipped."""
    is_expanded = any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if not is_expanded:
        constraints.CONSTRAIN(tensor, placements.factors(), json.dumps(spec))


def mark(tensor: torch.Tensor, spec: Spec) -> None:
    """Marks the tensor's storage. A view of part of a storage only gets a sharding constraint."""
    if not covers_storage(tensor):
        return constrain(tensor, spec)
    if _C.placement(tensor) == (index := _index(tensor, spec)):
        return
    value = _C.peek(tensor)
    if isinstance(value, np.ndarray):
        _C.assign(tensor, transfers.upload(value, index))
    elif value is None or placements.spec_of(value.sharding) != spec:
        constrain(tensor, spec)
    _C.set_placement(tensor, index)


def clear(tensor: torch.Tensor) -> None:
    mark(tensor, ())
    if covers_storage(tensor):
        _C.set_placement(tensor, 0)


def assign(tensor: torch.Tensor, array: jax.Array, spec: Spec) -> None:
    """Gives a tensor that covers its storage the value of an array that is split by `spec`."""
    if not covers_storage(tensor):
        raise ValueError("Shards can be loaded into a whole tensor, but not into a slice of one.")
    _C.assign(tensor, array)
    _C.set_placement(tensor, _index(tensor, spec))
    torch.autograd.graph.increment_version(tensor)


def _mark_gradient(leaf: torch.Tensor) -> None:
    spec = marked_spec(leaf) if leaf.device.type == "xla" else None
    if leaf.grad is not None and spec is not None:
        mark(leaf.grad, spec)


def _constrain_gradient(spec: Spec, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        constrain(gradient, spec)


def pass_to_gradient(tensor: torch.Tensor, spec: Spec) -> None:
    if not tensor.requires_grad:
        return
    if not tensor.is_leaf:
        tensor.register_hook(functools.partial(_constrain_gradient, spec))
    elif _mark_gradient not in (tensor._post_accumulate_grad_hooks or {}).values():
        tensor.register_post_accumulate_grad_hook(_mark_gradient)


def mark_state(optimizer: torch.optim.Optimizer) -> None:
    """Gives each state tensor that has its parameter's shape the parameter's mark."""
    if not placements.is_spmd():
        return
    for parameter, state in optimizer.state.items():
        if not getattr(parameter, "is_xla", False) or (spec := marked_spec(parameter)) is None:
            continue
        for value in state.values():
            is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_like and value.is_xla and _C.placement(value) != _C.placement(parameter):
                mark(value, spec)
