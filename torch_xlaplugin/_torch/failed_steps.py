"""Takes back the step counts that an optimizer keeps on the CPU, when its step fails."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_xlaplugin._executor import rescue


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not stepped or stepped[0].device.type != "xla":
        return
    state = optimizer.state

    def undo() -> None:
        for param in stepped:
            count = state.get(param, {}).get("step")
            on_host = count.is_cpu if isinstance(count, torch.Tensor) else isinstance(count, int)
            if on_host and param.device.type == "xla":
                state[param]["step"] -= 1

    rescue.on_failure(undo)


def register() -> None:
    register_optimizer_step_post_hook(_after_step)
