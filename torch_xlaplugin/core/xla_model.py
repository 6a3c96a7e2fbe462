"""Steps, reductions, random state and saving; usually imported as `xm`."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch

from torch_xlaplugin import runtime
from torch_xlaplugin._compat import devices as _devices
from torch_xlaplugin._compat import moving as _moving
from torch_xlaplugin._compat.checkpointing import optimization_barrier_
from torch_xlaplugin._compat.collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast_master_param,
    collective_broadcast,
    collective_permute,
    mesh_reduce,
    reduce_scatter,
    rendezvous,
)
from torch_xlaplugin._compat.collectives import Groups as _Groups
from torch_xlaplugin._compat.progress import RateTracker
from torch_xlaplugin._debug import queries as _queries
from torch_xlaplugin._debug.queries import get_stablehlo
from torch_xlaplugin._distributed import collectives as _ranks
from torch_xlaplugin._executor import steps as _steps
from torch_xlaplugin._executor.executor import executor as _executor
from torch_xlaplugin._runtime import client as _client
from torch_xlaplugin._runtime import world as _world
from torch_xlaplugin._torch import device_module as _device_module
from torch_xlaplugin._torch import serialization as _serialization
from torch_xlaplugin._torch.optimizers.groups import gradients as _gradients

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "RateTracker",
    "add_step_closure",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "fork_rng",
    "get_local_ordinal",
    "get_memory_info",
    "get_ordinal",
    "get_rng_state",
    "get_stablehlo",
    "get_xla_supported_devices",
    "is_master_ordinal",
    "is_xla_tensor",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimization_barrier_",
    "optimizer_step",
    "reduce_gradients",
    "reduce_scatter",
    "rendezvous",
    "save",
    "send_cpu_data_to_device",
    "set_replication",
    "set_rng_state",
    "unlazy",
    "wait_device_ops",
    "xla_device",
    "xla_device_hw",
    "xla_device_kind",
    "xla_real_devices",
    "xrt_world_size",
]

_Device = torch.device | str | None


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """`torch_xlaplugin.device(n)`. Raises if `devkind` is given and is not the platform."""
    if devkind and not _client.platform().answers_to(devkind):
        raise RuntimeError(
            f"Asked for a {devkind} device, but the platform is {runtime.device_type()}. "
            "Set PJRT_DEVICE to choose it."
        )
    return _devices.device(n)


def xla_device_hw(device: _Device) -> str:
    """The name of the platform behind `device`: `"CPU"`, `"CUDA"` or `"TPU"`."""
    _device_module.checked_index(device)
    return runtime.device_type()


def xla_device_kind(device: _Device = None) -> str:
    """The model of the hardware, as XLA names it."""
    return _device_module.get_device_name(device)


def xla_real_devices(devices: Sequence[_Device] | None = None) -> list[str]:
    """The hardware behind each of `devices`, or behind this process's, as in `"CUDA:1"`."""
    indices = [0] if devices is None else map(_device_module.checked_index, devices)
    return [_client.name_of(_client.device()) for _ in indices]


def get_xla_supported_devices(
    devkind: str | None = None, max_devices: int | None = None
) -> list[str]:
    """`["xla:0"]`, or an empty list if `devkind` is given and is not the platform."""
    if devkind and not _client.platform().answers_to(devkind):
        return []
    return [str(device) for device in _devices.devices()][:max_devices]


def get_memory_info(device: _Device = None) -> dict[str, int]:
    """The device's memory in use, its peak and its limit.

    On the CPU, where XLA does not count memory, these are the tensors' bytes and the machine's RAM.
    """
    _device_module.checked_index(device)
    return _queries.memory_info()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on the xla device."""
    return tensor.device.type == "xla"


def xrt_world_size(defval: int = 1) -> int:
    """The older name of `runtime.world_size`."""
    return runtime.world_size()


def get_ordinal(defval: int = 0) -> int:
    """The older name of `runtime.global_ordinal`."""
    return runtime.global_ordinal()


def get_local_ordinal(defval: int = 0) -> int:
    """The older name of `runtime.local_ordinal`."""
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first process of its host (`local`) or of the job, also under SPMD."""
    me = _world.current()
    return (me.local_rank if local else me.rank) == 0


def set_replication(device: _Device, devices: Sequence[_Device]) -> None:
    """Only sets `LOCAL_RANK`, for libraries that read it. Ranks are fixed when the job starts."""
    _device_module.checked_index(device)
    if "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(runtime.local_ordinal())
        # It stays in `os.environ`. A child that inherited it would wait to join a process group.
        os.unsetenv("LOCAL_RANK")


def master_print(
    *args: object, fd: IO[str] | None = None, local: bool = False, flush: bool = False
) -> None:
    """`print` on rank 0 only. With `local`, on the first process of each host."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """The older name of `sync`."""
    _steps.sync(wait, reset_scope)


def wait_device_ops(devices: Sequence[_Device] = ()) -> None:
    """Waits for the steps ended so far, their metrics and background compiles. It ends no step."""
    _executor.wait()
    _executor.finish_compiles()


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    """Runs all that is pending, `tensors` included, and waits. It does not end the step."""
    _executor.synchronize()


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after this thread next ends a step, where a read costs no extra run.

    Asynchronous closures run in order on one thread, and a later `sync` raises their errors.
    """
    _steps.add_closure(functools.partial(closure, *args), run_async)


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The gradients of the optimizer's parameters, for those that have one."""
    return [grad.data for grad in _gradients(optimizer)]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: _Groups = None, pin_layout: bool = True
) -> None:
    """Averages the optimizer's gradients over all ranks, or over this rank's group."""
    if runtime.world_size() > 1:
        ranks = len(_ranks.own_group(groups))
        all_reduce(REDUCE_SUM, _fetch_gradients(optimizer), 1 / ranks, groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: _Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients and steps. With `barrier`, also ends the step."""
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        mark_step()
    return loss


def get_rng_state(device: _Device = None) -> int:
    """The position of the device's random stream, as an int for `set_rng_state`."""
    _device_module.checked_index(device)
    generator = _device_module.default_generators[0]
    return (generator.initial_seed() + generator.get_offset()) % 2**64


def set_rng_state(seed: int, device: _Device = None) -> None:
    """Seeds the device's random stream, or returns it to a position from `get_rng_state`."""
    _devices.manual_seed(seed, device)


def fork_rng(device: _Device = None, enabled: bool = True) -> contextlib.AbstractContextManager:
    """A context manager that restores the random streams of the device and the CPU on exit."""
    return torch.random.fork_rng([_device_module.checked_index(device)], enabled, device_type="xla")


def send_cpu_data_to_device(datas: Any, device: _Device, input_sharding: Any = None) -> Any:
    """A copy of nested `datas` with its CPU tensors on the device, split by `input_sharding`.

    A lone tensor gives a list of one.
    """
    datas = [datas] if torch.is_tensor(datas) else datas
    if device == torch.device("cpu"):  # transformers calls this under `use_cpu=True` too.
        return _moving.to_cpu(datas)
    _device_module.checked_index(device)
    return _moving.to_device(datas, input_sharding)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    _executor.run_pending()
    return _moving.to_cpu(data) if convert else data


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    """`torch.save`, with xla tensors saved as CPU tensors so that the file loads anywhere.

    Shared storage stays shared. A path is replaced atomically, so a crash leaves the old contents.
    """
    _executor.run_pending()
    if is_master_ordinal(not global_master) or not master_only:
        _serialization.save_as_cpu(data, file_or_path)
    elif runtime.is_spmd():
        _serialization.save_as_cpu(data, os.devnull)  # The writer needs this process's shards.
