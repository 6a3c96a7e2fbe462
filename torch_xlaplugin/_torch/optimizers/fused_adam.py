"""Records the default step of torch's Adam and AdamW as one node.

The `_foreach_` path takes nine calls, and Python arithmetic for every parameter. On a small model
that is a quarter of the host's time. With `fused=True` the update is one node already. Step counts
that are on the device advance in a second node.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._torch.optimizers import step_counts
from torch_xlaplugin._torch.optimizers.groups import Tensors, local_shards

# Eager rounds half precision after each operator, and the fused operator would not.
_DTYPES = (torch.float32, torch.float64)
_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")


def _is_plain(params: Tensors, options: dict[str, Any]) -> bool:
    return (
        not torch.compiler.is_compiling()
        and bool(params)
        and params[0].device.type == "xla"
        and not options["differentiable"]
        and all(isinstance(options[name], int | float) for name in _NUMBERS[1:])
        and (isinstance(options["lr"], int | float) or options["lr"].shape == ())
        and all(param.dtype in _DTYPES and not param.is_cpu for param in params)
    )


def update(tensors: tuple[Tensors, ...], options: dict[str, Any], *more: str) -> None:
    fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    fused(*tensors, **{name: options[name] for name in (*_NUMBERS, "amsgrad", "maximize", *more)})


def default_step(theirs: Callable[..., None], *tensors: Tensors, **options: Any) -> None:
    params, steps = tensors[0], tensors[-1]
    local = local_shards(tensors)
    is_plain, capturable = bool(local) and _is_plain(params, options), options["capturable"]
    if is_plain and capturable and step_counts.are_packed(steps, params[0].device):
        step_counts.advance(steps, None)
    # Otherwise the counts stay on the CPU, as torch keeps them, and travel as the node's scalars.
    elif not is_plain or capturable or torch.is_tensor(options["lr"]) or not _C.count_on(steps):
        return theirs(*tensors, **options)
    update(local, options)
    # Unlike the operators that it replaces, the fused one does not bump the version counters.
    torch.autograd.graph.increment_version(params)


def fused_step(theirs: Callable[..., None], *tensors: Tensors, **options: Any) -> None:
    params, steps, found_inf = tensors[0], tensors[-1], options["found_inf"]
    if not (_is_plain(params, options) and step_counts.are_packed(steps, params[0].device)):
        return theirs(*tensors, **options)
    step_counts.advance(steps, None if found_inf is None else found_inf.reshape(()) != 0)
    update(tensors, options, "grad_scale", "found_inf")
