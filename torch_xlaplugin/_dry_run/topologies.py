"""Devices that XLA makes from the description of a GPU."""

import functools
import importlib.util
from typing import Any

from jax.experimental import topologies

from torch_xlaplugin._runtime.platforms import CUDA
from torch_xlaplugin._runtime.platforms.gpus import Gpu

# By compute capability, what one multiprocessor has: threads, float32 units, and KiB of shared
# memory for one block and in all.
_MULTIPROCESSORS = {
    75: (1024, 64, 64, 64),
    80: (2048, 64, 163, 164),
    86: (1536, 128, 99, 100),
    89: (1536, 128, 99, 100),
    90: (2048, 128, 227, 228),
}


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
        platform=CUDA.backend, target_config=_target_config(gpu), topology=f"1x1x{count}"
    )
    return description.devices
