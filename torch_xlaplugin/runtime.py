"""The platform that this process runs on, and its rank in the job; usually imported as `xr`."""

import os

from torch_xlaplugin._distributed import collectives as _collectives
from torch_xlaplugin._executor.executor import executor as _executor
from torch_xlaplugin._runtime import client as _client
from torch_xlaplugin._runtime import placements as _placements
from torch_xlaplugin._runtime import world as _world

__all__ = [
    "addressable_device_count",
    "addressable_runtime_device_count",
    "device_type",
    "execution",
    "global_device_count",
    "global_ordinal",
    "global_runtime_device_count",
    "host_index",
    "initialize_cache",
    "is_bf16_supported",
    "is_spmd",
    "local_device_count",
    "local_ordinal",
    "local_process_count",
    "process_count",
    "process_index",
    "set_device_type",
    "set_execution",
    "use_spmd",
    "world_size",
]


def device_type() -> str:
    """`"CPU"`, `"CUDA"` or `"TPU"`. Under `XLA_EMULATE`, it is the emulated platform."""
    return _client.platform().name


def set_device_type(pjrt_device: str) -> None:
    """Sets `PJRT_DEVICE`. Raises if the device has already started on another platform."""
    if _client.is_started() and not _client.platform().answers_to(pjrt_device):
        raise RuntimeError(f"It is too late for {pjrt_device!r}: the device is on {device_type()}.")
    os.environ["PJRT_DEVICE"] = pjrt_device


def execution() -> str:
    """The execution mode of this process: `"auto"`, `"compile"` or `"interpret"`."""
    _executor.mode.apply()
    return _executor.mode.current


def set_execution(way: str) -> None:
    """Overrides `XLA_EXECUTION`. Multi-process jobs and SPMD always compile."""
    _executor.mode.request(way)


def is_bf16_supported() -> bool:
    """Always `True`: every platform supports bfloat16."""
    return True


def use_spmd(auto: bool = False) -> None:
    """From now on the xla device stands for all the job's devices, and tensors can be sharded."""
    if auto:
        raise NotImplementedError("There is no automatic sharding. Mark with mark_sharding.")
    if not is_spmd() and _client.is_started():
        _executor.synchronize()
    _placements.use_spmd()
    if _client.is_started():
        _executor.mode.apply()


def is_spmd() -> bool:
    """Whether `use_spmd()` or `XLA_USE_SPMD` has turned SPMD on."""
    return _placements.is_spmd()


def world_size() -> int:
    """The number of ranks that take part in collectives. It is 1 for a lone process or SPMD."""
    return _collectives.size()


def global_ordinal() -> int:
    """This process's rank in the job. It is 0 for a lone process or SPMD."""
    return _collectives.rank()


def local_ordinal() -> int:
    """This process's rank on its host. It is 0 for a lone process or SPMD."""
    return 0 if is_spmd() else _world.current().local_rank


def process_count() -> int:
    """The number of processes in the job, also under SPMD."""
    return _world.current().size


def process_index() -> int:
    """This process's index in the job, also under SPMD."""
    return _world.current().rank


def local_process_count() -> int:
    """The number of the job's processes on this host, also under SPMD."""
    return _world.current().local_size


def host_index() -> int:
    """This host's index in the job, also under SPMD."""
    return process_index() // local_process_count()


def global_device_count() -> int:
    """The number of xla devices in the job: one for each rank."""
    return world_size()


def local_device_count() -> int:
    """The number of xla devices on this host: one for each rank."""
    return 1 if is_spmd() else local_process_count()


def addressable_device_count() -> int:
    """The number of xla devices that this process can put tensors on, which is always 1."""
    return 1


def global_runtime_device_count() -> int:
    """The number of devices that the platform has, in all the processes. A mesh has them all."""
    return _client.device_count()


def addressable_runtime_device_count() -> int:
    """The number of the platform's devices that belong to this process."""
    return _client.device_count() // process_count()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Moves the disk cache of programs to the folder `path`. With `readonly`, nothing is added."""
    _executor.compiler.disk_cache.configure(path, readonly)
