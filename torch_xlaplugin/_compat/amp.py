"""torch_xla's autocast, and a gradient scaler that leaves skipping a step to the device."""

import inspect
from typing import Any

import torch

from torch_xlaplugin._runtime import client
from torch_xlaplugin._torch.optimizers.groups import gradients


class autocast(torch.amp.autocast):  # noqa: N801 (torch's name)
    """Runs matmuls and convolutions in `dtype`: by default float16 on CUDA, else bfloat16."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        kind = torch.device(device).type
        if dtype is None and kind == "xla":
            dtype = client.platform().autocast_dtype
        super().__init__(kind, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Hands `found_inf` to an optimizer whose `step` takes it, with no read from the device.

    For any other optimizer, `use_zero_grad=True` zeroes the gradients on overflow and steps anyway,
    so momentum and weight decay still act. Otherwise the flag is read, and the step skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self,
        optimizer: torch.optim.Optimizer,
        optimizer_state: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> float | None:
        first, *others = optimizer_state["found_inf_per_device"].values()
        found_inf = sum((flag.to(first.device) for flag in others), first)
        if "found_inf" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(*args, **kwargs | {"found_inf": found_inf})
        if not self.use_zero_grad:
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        overflowed = found_inf != 0
        with torch.no_grad():
            for grad in gradients(optimizer):
                grad.masked_fill_(overflowed.to(grad.device), 0)
        return optimizer.step(*args, **kwargs)
