"""The module `torch.xla`, through which torch's device-agnostic code reaches the device.

The device is torch's accelerator, so `torch.accelerator` reaches the same functions.

- There is one device and one stream. Recording an event with `enable_timing=True` synchronizes.
- `torch.Generator("xla")` makes an independent random stream.
- `memory_allocated` and its peak count the bytes of live storages, computed or not, and leave out
  XLA's temporaries. `memory_reserved` is the same figure. `mem_get_info` is the platform's own.
- On the CPU, `empty_cache` frees the memory that is kept between steps.
- Autocast supports bfloat16 and float16 on every platform.
"""

import contextlib
import functools
import operator
from typing import Any

import torch

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._debug import queries
from torch_xlaplugin._executor.executor import executor as _executor
from torch_xlaplugin._runtime import client
from torch_xlaplugin._runtime.platforms.base import Properties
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
memory_reserved = torch.accelerator.memory_reserved
max_memory_reserved = torch.accelerator.max_memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
empty_cache = torch.accelerator.empty_cache

# Without this, torch.utils.checkpoint would draw new dropout masks when it recomputes: it saves
# the random state only of an initialized device. The generator works before the runtime starts.
_initialized = True

_Device = torch.device | str | int | None


def index_of(device: _Device) -> int:
    if isinstance(device, torch.device | str):
        if torch.device(device).type != "xla":
            raise ValueError(f"Expected an xla device, but got {device}")
        device = torch.device(device).index
    return current_device() if device is None or device < 0 else device


def checked_index(device: _Device) -> int:
    """Returns the index of this process's device, or raises if `device` is another one.

    It also starts the runtime, so that a missing platform is an error where a device is named.
    """
    index = index_of(device)
    if _C.device_index() < 0:  # See csrc/device/device.h.
        _C.set_device_index(client.choose(index))
    _lazy_init()
    if index != (own := current_device()):
        raise IndexError(
            f"Invalid device xla:{index}: a process has one xla device, xla:{own}. To use several "
            "devices, start a process for each, as torchrun does."
        )
    return index


@functools.cache
def _start() -> None:
    _executor.mode.apply()
    _C.set_accelerator(not client.platform().is_host)
    autocast.alias = client.platform().autocast_alias


def _lazy_init() -> None:
    if _C.device_index() >= 0:
        client.device()
        _start()


def _is_in_bad_fork() -> bool:
    return False  # torch asks this only before seeding, which never touches the runtime.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return client.is_started()


def device_count() -> int:
    return current_device() + 1  # torch refuses any index that is not below the count.


def current_device() -> int:
    return max(_C.device_index(), ~_C.device_index())


def set_device(device: _Device) -> None:
    checked_index(device)


def get_device_name(device: _Device = None) -> str:
    checked_index(device)
    return client.device_kind()


def get_device_properties(device: _Device = None) -> Properties:
    """The name, `total_memory` and `multi_processor_count`, and a GPU's `major` and `minor`."""
    checked_index(device)
    return client.properties(client.device().local_hardware_id or 0)


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The free bytes of the device, and all the bytes that this process may use there."""
    checked_index(device)
    memory = queries.memory_info()
    return max(memory["bytes_limit"] - memory["bytes_used"], 0), memory["bytes_limit"]


class device(contextlib.nullcontext[None]):  # noqa: N801 (torch's name)
    def __init__(self, device: _Device) -> None:
        super().__init__()
        self.idx = checked_index(device)


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(checked_index(device))


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def synchronize(device: _Device = None) -> None:
    """Runs all pending work and waits for it."""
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
