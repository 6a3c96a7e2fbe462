"""Takes back the step counts that an optimizer keeps on the CPU, when its step fails."""

import torch

from torch_xlaplugin._executor import rescue
from torch_xlaplugin._torch.optimizers.groups import parameters


def before_step(optimizer: torch.optim.Optimizer) -> None:
    rescue.in_optimizer.step = True


def after_step(optimizer: torch.optim.Optimizer) -> None:
    vars(rescue.in_optimizer).clear()
    stepped = [p for p in parameters(optimizer) if p.grad is not None]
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
