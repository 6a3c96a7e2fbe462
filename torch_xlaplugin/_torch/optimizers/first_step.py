"""Gives an optimizer's first step the graph of all its later ones, which saves a whole compile.

The first step differs in that it makes its state, as zeros. Uploaded beforehand, those zeros are
inputs of the program, as the state is from then on. A gradient scaler's state is treated alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._dry_run import shapes_only
from torch_xlaplugin._executor.compile import offloading
from torch_xlaplugin._lowering.ir.specs import Layout
from torch_xlaplugin._runtime import client, placements, transfers
from torch_xlaplugin._torch.optimizers import adam, sgd, step_counts

# Only these exact types: a subclass may keep other state, or detect its first step by having none.
_ADAMS = torch.optim.Adam, torch.optim.AdamW, adam.Adam, adam.AdamW
_SGDS = torch.optim.SGD, sgd.SGD


def _zeros_like(tensor: torch.Tensor, is_adams: bool = False) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return DTensor(_zeros_like(tensor.to_local(), is_adams), tensor._spec, requires_grad=False)
    # In a dry run, the model may be larger than this machine's memory.
    if shapes_only.is_in_use and not placements.is_spmd():
        _C.assign(made := torch.empty_like(tensor), shapes_only.zeros(Layout.of(tensor).spec))
        return made
    if is_adams and (on_host := offloading.zeros(Layout.of(tensor).spec)) is not None:
        _C.assign(made := torch.empty_like(tensor), on_host)
        return made
    return torch.empty_like(tensor).copy_(torch.zeros((), dtype=tensor.dtype, device="cpu"))


def _initial_state(optimizer: torch.optim.Optimizer, group: Any, param: torch.Tensor) -> Any:
    if type(optimizer) in _SGDS:
        # Only without dampening is a buffer of zeros the same as none.
        has_buffer = group["momentum"] and not group["dampening"]
        return {"momentum_buffer": _zeros_like(param)} if has_buffer else {}
    is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
    step = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device="cpu")
    names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    return {"step": step} | {name: _zeros_like(param, is_adams=True) for name in names}


def make_state(optimizer: torch.optim.Optimizer) -> None:
    if optimizer.state or type(optimizer) not in _ADAMS + _SGDS:
        return
    for group in optimizer.param_groups:
        if group["differentiable"] or group.get("momentum") == 0:
            continue
        made = []
        for param in group["params"]:
            is_due = param.grad is not None and param.device.type == "xla"
            if is_due and (state := _initial_state(optimizer, group, param)):
                optimizer.state[param] = state
                made.append(state)
        if made and type(optimizer) in _ADAMS and (group["fused"] or group["capturable"]):
            step_counts.pack(made, torch.device("xla"))


def start_scaler(theirs: Callable[..., None], scaler: Any, device: torch.device) -> None:
    if _C.is_capturing_graph():
        raise RuntimeError(
            "Each replay would reset this GradScaler. Run a step before the capture."
        )
    if device.type != "xla":
        return theirs(scaler, device)
    theirs(scaler, torch.device("cpu"))
    scale = scaler._scale
    scaler._scale, scaler._growth_tracker = scale.to(device), scaler._growth_tracker.to(device)
    if not client.platform().is_host:
        # Otherwise the host would take its reciprocal, in the first step alone.
        _C.assign(scaler._scale, transfers.upload(scale.numpy()))
