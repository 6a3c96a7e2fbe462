"""Activation checkpointing with an optimization barrier."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch.utils._pytree import tree_leaves

from torch_xlaplugin._lowering.ir.arrays import require_xla

_Module = TypeVar("_Module", bound=torch.nn.Module)


@torch.compiler.disable
def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """Passes `tensors` through one StableHLO `optimization_barrier`. No value changes."""
    require_xla("optimization_barrier_", tensors)
    if not (aliases := [tensor.data for tensor in tensors]):  # Autograd sees no write to these.
        return
    for tensor, value in zip(aliases, torch.ops.xlaplugin.barrier.default(aliases), strict=True):
        if 0 not in tensor.stride():  # An expanded tensor cannot be written to.
            tensor.copy_(value)


def _on_device(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if getattr(leaf, "is_xla", False)]


def apply_backward_optimization_barrier(m: torch.nn.Module) -> None:
    """Makes backward finish the gradients of `m` before it goes on to earlier layers."""

    def hook(module: torch.nn.Module, grad_input: Any, grad_output: Any) -> None:
        optimization_barrier_(_on_device([grad_input, [p.grad for p in module.parameters()]]))

    m.register_full_backward_hook(hook)


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = False, **kwargs: Any
) -> Any:
    """torch's activation checkpointing, with an optimization barrier before the recomputation.

    With torch's own `checkpoint`, there is a barrier only before the first large recomputed matmul.
    """
    result = torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=use_reentrant, **kwargs
    )
    inputs = _on_device((args, kwargs))

    def before_backward(gradient: torch.Tensor) -> None:
        # The gradient passes the barrier too, so that the recomputation has to wait for it.
        optimization_barrier_(_on_device([gradient, *inputs]))
        inputs.clear()  # The hook lives as long as the loss does.

    for output in _on_device(result):
        if output.grad_fn and not any(output is tensor for tensor in inputs):
            output.register_hook(before_backward)
    return result


def checkpoint_module(module: _Module) -> _Module:
    """Wraps the module's `forward` in `utils.checkpoint.checkpoint`, and returns the module."""
    module.forward = functools.partial(checkpoint, module.forward)
    return module
