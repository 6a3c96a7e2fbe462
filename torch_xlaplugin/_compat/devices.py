"""The device, under the names of torch_xla's top level."""

import torch

from torch_xlaplugin._torch import device_module


def device(index: int | None = None) -> torch.device:
    """Returns `xla:0` and starts the runtime. A missing platform is an error here."""
    return torch.device("xla", device_module.checked_index(index))


def devices() -> list[torch.device]:
    """The xla devices of this process: `[xla:0]`."""
    return [device()]


def device_count() -> int:
    """The number of xla devices of this process: 1."""
    return len(devices())


def manual_seed(seed: int, device: torch.device | str | None = None) -> None:
    """Seeds the xla device alone. `torch.manual_seed` seeds it too."""
    device_module.checked_index(device)
    device_module.manual_seed(seed)
