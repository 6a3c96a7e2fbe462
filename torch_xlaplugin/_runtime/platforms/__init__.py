"""What differs between a CPU, an NVIDIA GPU and a TPU. No other code asks which it is on."""

import functools
from typing import Any

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime.platforms import emulation, gpus
from torch_xlaplugin._runtime.platforms.base import Platform
from torch_xlaplugin._runtime.platforms.cpu import CPU
from torch_xlaplugin._runtime.platforms.cuda import CUDA
from torch_xlaplugin._runtime.platforms.tpu import TPU

ALL = CPU, CUDA, TPU


def named(name: str) -> Platform | None:
    """Finds a platform by its name, as a user or JAX spells it."""
    return next((platform for platform in ALL if platform.answers_to(name)), None)


def of(device: Any) -> Platform:
    if not (found := named(device.platform)):
        raise RuntimeError(
            f"JAX has chosen its {device.platform} back end, which is not supported. Set "
            "PJRT_DEVICE to CPU, CUDA or TPU."
        )
    return found


@functools.cache
def _emulation(given: str) -> Platform | None:
    if not given or given == "0" or CPU.answers_to(given):
        return None
    if TPU.answers_to(given):
        return emulation.EmulatedTpu()
    try:
        return emulation.EmulatedCuda(gpus.find(gpus.DEFAULT if CUDA.answers_to(given) else given))
    except ValueError:
        raise ValueError(
            f"XLA_EMULATE={given!r} is no accelerator: use cuda, tpu, or one of the GPUs "
            f"{', '.join(gpus.GPUS)}."
        ) from None


def emulated() -> Platform | None:
    """The accelerator that XLA_EMULATE asks the CPU to emulate, if any."""
    return _emulation(settings.text("XLA_EMULATE"))
