"""The module `torch.xla`, through which torch's device-agnostic code reaches the device."""

import contextlib
import functools
import operator
from typing import Any

import torch

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.executor import executor as _executor
from torch_xlaplugin._runtime import client
from torch_xlaplugin._torch import autocast, graphs

Stream = torch.Stream
Event = torch.Event
XLAGraph = graphs.XLAGraph
graph = graphs.graph
graph_pool_handle = graphs.graph_pool_handle
is_current_stream_capturing = graphs.is_current_stream_capturing
default_generators = (_C.default_generator(),)

memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
empty_cache = torch.accelerator.empty_cache

# Without this, torch.utils.checkpoint would draw new dropout masks when it recomputes. It asks
# whether there is a random state to save, and the generator needs no runtime.
_initialized = True

_Device = torch.device | str | int | None


def checked_index(device: _Device) -> int:
    """Starts the runtime, so that a missing platform is an error where a device is first named."""
    _lazy_init()
    if isinstance(device, torch.device | str):
        if torch.device(device).type != "xla":
            raise ValueError(f"Expected an xla device, but got {device}")
        device = torch.device(device).index
    if device not in (None, -1, 0):
        raise IndexError(f"Invalid device xla:{device}: a process has one xla device, xla:0.")
    return 0


@functools.cache
def _start() -> None:
    _executor.mode.apply()
    _C.fuse_attention_dropout(not client.platform().is_host)
    autocast.alias = client.platform().autocast_alias


def _lazy_init() -> None:
    client.device()
    _start()


def _is_in_bad_fork() -> bool:
    return False  # Seeding, which is what torch asks this for, never touches the runtime.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return client.is_started()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    checked_index(device)


def get_device_name(device: _Device = None) -> str:
    checked_index(device)
    return client.device_kind()


class device(contextlib.nullcontext[None]):  # noqa: N801 (torch's name)
    def __init__(self, device: _Device) -> None:
        super().__init__()
        self.idx = checked_index(device)


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(checked_index(device))


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def synchronize(device: _Device = None) -> None:
    """Runs all pending work and waits for it, so that a timer around it tells the truth."""
    checked_index(device)
    _executor.synchronize()


def manual_seed(seed: int) -> None:
    default_generators[0].manual_seed(operator.index(seed))
    _executor.note_seeding()


def seed() -> None:
    default_generators[0].seed()


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return default_generators[0].initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return default_generators[0].get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    default_generators[0].set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True
