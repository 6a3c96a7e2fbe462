"""What the sync-free optimizers share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xlaplugin._torch.optimizers import step_counts
from torch_xlaplugin._torch.optimizers.groups import Tensors

_PLAIN = torch.Tensor, torch.nn.Parameter


def assign(targets: Tensors, values: Sequence[torch.Tensor], skip: torch.Tensor | None) -> None:
    for target, value in zip(targets, values, strict=True):
        # Autograd has saved `target` for a differentiable step, so `where` reads a copy.
        target.copy_(value if skip is None else torch.where(skip, target.clone(), value))


def _in_rounds(params: Tensors) -> list[Tensors]:
    """Puts parameters that share memory in different rounds, so each sees the other's update."""
    if torch.compiler.is_compiling() or any(type(p) not in _PLAIN for p in params):
        return [params]
    rounds = itertools.zip_longest(*step_counts.by_storage(params))
    return [[param for param in each if param is not None] for each in rounds]


class SyncFree(torch.optim.Optimizer):
    _updates_in_place = False  # If not, `_update` computes all new values before it assigns any.

    def _update(self, group: dict[str, Any], params: Tensors, skip: torch.Tensor | None) -> None:
        """Steps `params`, which have gradients, unless the 0-dim bool `skip` is true."""
        raise NotImplementedError

    def _counts(self, group: dict[str, Any], params: Tensors) -> Tensors:
        """The step counts of `params`, which share one storage with the rest of their group's."""
        device = params[0].device
        if not step_counts.are_packed([self.state[param]["step"] for param in params], device):
            states = (self.state.get(p, {}) for p in group["params"] if p.device == device)
            step_counts.pack([state for state in states if "step" in state], device)
        return [self.state[param]["step"] for param in params]

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None
    ) -> Any:
        if found_inf is not None and not isinstance(found_inf, torch.Tensor):
            raise TypeError(f"found_inf must be a tensor, not {type(found_inf).__name__}")
        if found_inf is not None and found_inf.numel() != 1:
            raise ValueError(f"found_inf must have one element, but has shape {found_inf.shape}")
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                by_device: dict[torch.device, Tensors] = {}
                for param in group["params"]:
                    if param.grad is not None:
                        by_device.setdefault(param.device, []).append(param)
                for device, params in by_device.items():
                    skip = None if found_inf is None else found_inf.reshape(()).to(device) != 0
                    is_safe = self._updates_in_place and not group["differentiable"]
                    for each in [params] if is_safe else _in_rounds(params):
                        self._update(group, each, skip)
        return loss

    # `fused=True` sets this, and a scaler would then pass the flag as an attribute instead.
    @property
    def _step_supports_amp_scaling(self) -> bool:
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass
