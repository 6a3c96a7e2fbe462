"""Gives an optimizer's first step the graph of all its later ones, which saves a whole compile.

The first step differs in that it makes its state, as zeros. Uploaded beforehand, those zeros are
inputs of the program, as the state is from then on. The same goes for a gradient scaler's.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_xlaplugin._torch import step_counts
from torch_xlaplugin.amp import syncfree

# Not their subclasses, which may keep other state, or tell the first step by having none.
_ADAMS = torch.optim.Adam, torch.optim.AdamW, syncfree.Adam, syncfree.AdamW
_SGDS = torch.optim.SGD, syncfree.SGD


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor).copy_(torch.zeros((), dtype=tensor.dtype, device="cpu"))


def _initial_state(optimizer: torch.optim.Optimizer, group: Any, param: torch.Tensor) -> Any:
    if type(optimizer) in _SGDS:
        # Only without dampening is a buffer of zeros the same as none.
        has_buffer = group["momentum"] and not group["dampening"]
        return {"momentum_buffer": _zeros_like(param)} if has_buffer else {}
    is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
    step = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device="cpu")
    names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    moments = {name: _zeros_like(param) for name in names}
    # The counts of a fused optimizer go to the device together, later.
    on_device = group["capturable"] and not group["fused"]
    return {"step": step.to(param.device) if on_device else step, **moments}


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or optimizer.state or type(optimizer) not in _ADAMS + _SGDS:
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
        if made and group["fused"] and type(optimizer) in _ADAMS:
            step_counts.pack(made, torch.device("xla"))


def _upload_scaler_state() -> None:
    scaler: Any = torch.amp.GradScaler
    initialize = scaler._lazy_init_scale_growth_tracker

    def by_upload(self: Any, device: torch.device) -> None:
        if device.type != "xla":
            return initialize(self, device)
        initialize(self, torch.device("cpu"))
        self._scale, self._growth_tracker = self._scale.to(device), self._growth_tracker.to(device)

    scaler._lazy_init_scale_growth_tracker = by_upload


def register() -> None:
    _upload_scaler_state()
    register_optimizer_step_pre_hook(_before_step)
