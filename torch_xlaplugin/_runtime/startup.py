"""What JAX is told before it starts: which back ends and GPUs, and how much memory and CPU."""

import contextlib
import os
from collections.abc import Iterator

import jax
from jax._src import hardware_utils

from torch_xlaplugin._base import settings, threads

VISIBLE_GPUS = "jax_cuda_visible_devices"

# cuDNN, NCCL and CUDA graphs allocate beside XLA's pool, which never gives memory back.
MEMORY_FRACTION = 0.95


def _share_gpu_memory() -> None:
    """XLA would take three quarters of a GPU at its start, and never more."""
    preallocates = os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # These are the spellings that JAX takes for no. It refuses to see both names of the fraction.
    if preallocates in ("false", "False", "0") and not settings.text("XLA_CLIENT_MEM_FRACTION"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))


@contextlib.contextmanager
def configured(platform: str | None, one_gpu: bool) -> Iterator[None]:
    """For the block that starts JAX. If that fails, another platform can still be chosen."""
    _share_gpu_memory()
    if not (has_gpu := hardware_utils.has_visible_nvidia_gpu()):
        # JAX will pass over CUDA, but an installed plugin would first print a traceback.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    wanted = {}
    if platform and not settings.text("JAX_PLATFORMS"):
        # JAX needs its CPU back end beside any other, for callbacks and host arrays.
        wanted["jax_platforms"] = "cpu" if platform == "CPU" else f"{platform.lower()},cpu"
    if one_gpu:
        wanted[VISIBLE_GPUS] = "0"
    before = {name: jax.config.values[name] for name in wanted}
    for name, value in wanted.items():
        jax.config.update(name, value)
    # XLA reads this as it makes its pool. A child process has to choose for itself, and a GPU's
    # compiler should keep all the cores although torchrun gives each rank one thread.
    is_cpu = platform == "CPU" or not (platform or has_gpu)
    if is_ours := is_cpu and not settings.text("PJRT_NPROC"):
        os.environ["PJRT_NPROC"] = str(threads.count())
    try:
        yield
    except BaseException:
        for name, value in before.items():
            jax.config.update(name, value)
        raise
    finally:
        if is_ours:
            del os.environ["PJRT_NPROC"]
