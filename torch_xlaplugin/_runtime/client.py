"""Which platform and device this process uses."""

import functools
import os
from typing import Any

import jax
import jax.extend.backend
from jax._src import lib as jax_libraries

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime import peers, startup, world

_EXTRAS = {
    "CPU": "",
    "CUDA": "Install the `cuda13` or `cuda12` extra, as in `pip install '.[cuda13]'`.",
    "TPU": "Install the `tpu` extra, as in `pip install '.[tpu]'`.",
}

# Each is a thread or a whole process.
MAX_CPU_DEVICES = 256

# In a dry run, the platform that programs are made for. The CPU stands in for its devices.
rehearsed: str | None = None

_owner: int | None = None
_wants_all = False
_left_gpus_closed = False
_rank_devices: list[Any] = []


def requested() -> str | None:
    given = settings.text("PJRT_DEVICE")
    name = "CUDA" if given.upper() == "GPU" else given.upper()
    if name and name not in _EXTRAS:
        raise ValueError(f"PJRT_DEVICE={given!r} is not a platform: use CPU, CUDA or TPU.")
    return "CPU" if rehearsed else name or None


def cpu_devices() -> int | None:
    count = settings.number("CPU_NUM_DEVICES", least=1)
    if count and count > MAX_CPU_DEVICES:
        raise ValueError(f"CPU_NUM_DEVICES={count} is over the limit of {MAX_CPU_DEVICES}.")
    return count


def _first_device(name: str | None) -> Any:
    try:
        return jax.local_devices(backend=name and name.lower())[0]
    except RuntimeError as error:
        if name is None:
            raise
        raise RuntimeError(
            f"PJRT_DEVICE asks for {name}, but JAX has no such device here. {_EXTRAS[name]} "
            f"JAX says: {error}"
        ) from None


@functools.cache
def _device() -> Any:
    global _owner, _left_gpus_closed, _rank_devices
    name, count = requested(), cpu_devices()
    if count and count != jax.config.values["jax_num_cpu_devices"]:
        try:
            jax.config.update("jax_num_cpu_devices", count)
        except RuntimeError:
            raise RuntimeError(
                f"CPU_NUM_DEVICES={count} comes too late: JAX has already started. Call "
                "torch_xlaplugin.device() before the program's own first use of JAX."
            ) from None
    has_its_share = peers.join(_wants_all)
    # Each GPU that is opened costs hundreds of megabytes of its memory, and may be another job's.
    one_gpu = not _wants_all and jax.config.values[startup.VISIBLE_GPUS] == "all"
    with startup.configured(name, one_gpu):
        found = _first_device(name)
    _left_gpus_closed = found.platform == "gpu" and not _wants_all and (one_gpu or has_its_share)
    # TPUs are numbered by where they lie, whichever ranks have them.
    by_id = {str(each.id).encode(): each for each in found.client.devices()}
    _rank_devices = [by_id[i] for i in peers.exchange(str(found.id).encode(), peers.everyone())]
    _owner = os.getpid()
    return found


def device_count() -> int:
    """How many devices SPMD has, or would have. That includes GPUs that have not been opened."""
    opened = len(devices())
    if not _left_gpus_closed:
        return opened
    assert jax_libraries.cuda_versions is not None
    return max(opened, world.current().size * jax_libraries.cuda_versions.cuda_device_count())


def open_all() -> None:
    """From now on this process has all the GPUs that it need not share with another rank."""
    global _wants_all
    is_short = is_started() and device_count() > len(devices())
    if is_short and world.current().size > 1:
        raise RuntimeError(
            "This process has joined its job with one GPU, and SPMD needs all of its host's. Call "
            "use_spmd() before the xla device is first used, or set XLA_USE_SPMD=1."
        )
    _wants_all = True
    if is_short:
        # Arrays keep the old client alive, until a program needs them and they are moved.
        jax.extend.backend.clear_backends()
        jax.config.update(startup.VISIBLE_GPUS, "all")
        _device.cache_clear()


def is_started() -> bool:
    return _owner is not None


def is_forked() -> bool:
    """XLA's threads do not survive a fork."""
    return _owner is not None and _owner != os.getpid()


def device() -> Any:
    """Starts the runtime on first use."""
    if is_forked():
        raise RuntimeError(
            "The xla device cannot be used in a process forked after its parent used it. Keep "
            "this process's tensors on the CPU, or start it with the 'spawn' method."
        )
    return _device()


def devices() -> list[Any]:
    """Those of all the processes. A device's number is its position here."""
    return device().client.devices()


def rank_devices() -> list[Any]:
    """The one device of each process, by rank."""
    device()
    return _rank_devices


def name_of(device: Any) -> str:
    return f"{platform()}:{devices().index(device)}"


def platform_of(device: Any) -> str:
    name = device.platform.upper()
    return "CUDA" if name == "GPU" else name


def platform() -> str:
    """As programs and their users should think of it."""
    real = platform_of(device())
    return rehearsed or real
