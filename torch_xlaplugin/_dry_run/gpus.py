"""The GPUs that XLA can be told to compile for, and stand-ins for their devices."""

import functools
import importlib.util
import re
from typing import Any, NamedTuple

from jax.experimental import topologies


class Gpu(NamedTuple):
    """From NVIDIA's data sheets, and the CUDA guide's table of compute capabilities."""

    name: str
    capability: int  # 86 stands for 8.6.
    memory_mib: int  # What CUDA can allocate, which is a little under the nominal size.
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: int
    l2_mib: int


GPUS = {
    "t4": Gpu("Tesla T4", 75, 14_900, 40, 1.59, 320, 4),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 81_000, 108, 1.41, 2039, 40),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 80, 40_300, 108, 1.41, 1555, 40),
    "a10": Gpu("NVIDIA A10", 86, 22_500, 72, 1.695, 600, 6),
    "l4": Gpu("NVIDIA L4", 89, 22_500, 58, 2.04, 300, 48),
    "l40s": Gpu("NVIDIA L40S", 89, 45_400, 142, 2.52, 864, 96),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 81_000, 132, 1.98, 3352, 50),
    "h200": Gpu("NVIDIA H200", 90, 143_000, 132, 1.98, 4800, 50),
}

# Of a multiprocessor: its threads, its float32 units, and KiB of shared memory for one block and
# for all.
_MULTIPROCESSORS = {
    75: (1024, 64, 64, 64),
    80: (2048, 64, 163, 164),
    86: (1536, 128, 99, 100),
    89: (1536, 128, 99, 100),
    90: (2048, 128, 227, 228),
}


def find(name: str) -> str:
    """The key of a GPU whose name may be typed as in "NVIDIA A100 40GB"."""
    words = [word for word in re.split(r"[\s_-]+", name.lower()) if word]
    key = "-".join(word for word in words if word not in ("nvidia", "tesla", "80gb"))
    if key not in GPUS:
        raise ValueError(f"{name!r} is not a GPU that dry_run knows: use {', '.join(GPUS)}.")
    return key


def check_installation() -> None:
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (13, 12)):
        raise ImportError(
            "Compiling for a GPU needs XLA's CUDA compiler. Install the `dry-run` extra, as in "
            "`pip install '.[dry-run]'`."
        )


def _target_config(gpu: Gpu) -> str:
    threads, units, block_kib, shared_kib = _MULTIPROCESSORS[gpu.capability]
    major, minor = divmod(gpu.capability, 10)
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {gpu.multiprocessors} fpus_per_core: {units} clock_rate_ghz: {gpu.gigahertz}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {block_kib << 10}
          shared_memory_per_core: {shared_kib << 10} l2_cache_size: {gpu.l2_mib << 20}
          device_memory_size: {gpu.memory_mib << 20}
          memory_bandwidth: {gpu.gigabytes_a_second * 10**9}
        }}
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 24 }} runtime_version {{ major: 13 }}
    """


@functools.cache
def devices(gpu: Gpu, count: int) -> list[Any]:
    """Programs can be lowered and compiled for these, but not run."""
    description = topologies.get_topology_desc(
        platform="cuda", target_config=_target_config(gpu), topology=f"1x1x{count}"
    )
    return description.devices
