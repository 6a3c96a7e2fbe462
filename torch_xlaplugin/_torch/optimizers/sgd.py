"""The sync-free SGD."""

from typing import Any

import torch

from torch_xlaplugin._torch.optimizers import step_counts
from torch_xlaplugin._torch.optimizers.groups import Tensors
from torch_xlaplugin._torch.optimizers.syncfree import SyncFree, assign


def _preserved(tensors: Tensors) -> Tensors:
    """Autograd saves the operands of a differentiable step, and the originals are overwritten."""
    return [tensor.clone() for tensor in tensors] if torch.is_grad_enabled() else tensors


def _add_scaled(bases: Tensors, terms: Tensors, factor: float | torch.Tensor) -> Any:
    """Rounds once, as torch.optim does. `alpha` would read a tensor from its device."""
    if not isinstance(factor, torch.Tensor):
        return torch._foreach_add(bases, terms, alpha=factor)
    return torch._foreach_add(bases, [term * factor.reshape(()) for term in terms])


class SGD(SyncFree, torch.optim.SGD):
    """`torch.optim.SGD` with `step(closure=None, found_inf=None)`."""

    def _update(self, group: dict[str, Any], params: Tensors, skip: torch.Tensor | None) -> None:
        grads: Any = [param.grad for param in params]
        if group["maximize"]:
            grads = torch._foreach_neg(grads)
        before = _preserved(params)
        if isinstance(decay := group["weight_decay"], torch.Tensor) or decay:
            grads = _add_scaled(grads, before, decay)
        if momentum := group["momentum"]:
            buffers = self._advance_momentum(group, params, grads, skip)
            nesterov = group["nesterov"]
            grads = torch._foreach_add(grads, buffers, alpha=momentum) if nesterov else buffers
        assign(params, _add_scaled(before, grads, -group["lr"]), skip)

    def _advance_momentum(
        self, group: dict[str, Any], params: Tensors, grads: Tensors, skip: torch.Tensor | None
    ) -> Tensors:
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(param)
                # The first step is not dampened, and only the device knows which one that is.
                if group["dampening"]:
                    state["step"] = torch.zeros((), device="cpu")
        buffers = [state["momentum_buffer"] for state in states]
        decayed = torch._foreach_mul(_preserved(buffers), group["momentum"])
        advanced = list(torch._foreach_add(decayed, grads, alpha=1 - group["dampening"]))
        if counted := [index for index, state in enumerate(states) if "step" in state]:
            steps = self._counts(group, [params[index] for index in counted])
            for index, step in zip(counted, steps, strict=True):
                advanced[index] = torch.where(step == 0, grads[index], advanced[index])
            step_counts.advance(steps, skip)
        assign(buffers, advanced, skip)
        return advanced

    def state_dict(self) -> dict[str, Any]:
        """The state in torch's format, where a parameter that was never stepped has no buffer."""
        saved = super().state_dict()
        saved["state"] = {
            key: {name: value for name, value in state.items() if name != "step"}
            for key, state in saved["state"].items()
            if state.get("step", 1) != 0
        }
        return saved
