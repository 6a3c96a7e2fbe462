"""Refuses to capture a step that leaves part of its work to the host, which no replay repeats."""

import weakref

import torch

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._torch.optimizers.groups import Tensors, parameters

_stateless: weakref.WeakKeyDictionary[torch.optim.Optimizer, Tensors] = weakref.WeakKeyDictionary()


def _refuse(optimizer: torch.optim.Optimizer, reason: str) -> None:
    raise RuntimeError(f"The step of this {type(optimizer).__name__} cannot be captured: {reason}")


def _is_on_host(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def before_step(optimizer: torch.optim.Optimizer) -> None:
    if not _C.is_capturing_graph():
        return
    for group in optimizer.param_groups:
        if _is_on_host(group.get("lr")):
            _refuse(optimizer, "its learning rate is a CPU tensor. Move it to the device.")
    for state in optimizer.state.values():
        count = state.get("step") if isinstance(state, dict) else None
        if _is_on_host(count) or isinstance(count, int):
            _refuse(optimizer, "it counts its steps on the CPU. Make it with capturable=True.")
    _stateless[optimizer] = [p for p in parameters(optimizer) if not optimizer.state.get(p)]


def after_step(optimizer: torch.optim.Optimizer) -> None:
    if not _C.is_capturing_graph():
        return
    made = [optimizer.state.pop(param, None) for param in _stateless.pop(optimizer, [])]
    if any(made):
        _refuse(optimizer, "each replay would make its state anew. Run a step before the capture.")
