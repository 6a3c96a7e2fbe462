"""A program's FLOPs by XLA's cost analysis, and the device's peak FLOP/s."""

import functools
import time
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from torch_xlaplugin._executor.compile.programs import Program
from torch_xlaplugin._executor.compile.targets import Sharded
from torch_xlaplugin._lowering.selection import portable
from torch_xlaplugin._runtime import client

_MEASURING_SECONDS = 0.3


def _is_on_host() -> bool:
    return client.platform().hardware.is_host


def flops(program: Program) -> float | None:
    """The FLOPs of one run, counted before optimisation, since XLA counts none in a library call.

    Rounding guards are left out, because they are not the model's arithmetic.
    """
    with portable():
        analysis = program.lower(guarded=False).cost_analysis()
    analysis = analysis or program.compiled.result().cost_analysis()
    return max(analysis.get("flops", 0.0), 0.0) if analysis else None


def devices(program: Program) -> int:
    """How many devices share the program's FLOPs. CPU devices share one CPU, and count as one."""
    is_spread = isinstance(program.target, Sharded) and not _is_on_host()
    return len(program.target.devices) if is_spread else 1


def matmul_dtype(programs: Iterable[Program]) -> str:
    """The narrowest float that the programs compute with, which has the highest peak."""
    used = {spec.dtype.name for program in programs for spec in program.graph.values}
    return next((d for d in ("bfloat16", "float16") if d in used and not _is_on_host()), "float32")


@functools.cache
def measured_peak(dtype: str) -> float:
    """FLOP/s in the fastest of several large matmuls."""
    size = 1024 if _is_on_host() else 8192
    matrix = jnp.ones((size, size), dtype, device=client.device())
    matmul = jax.jit(jnp.matmul)
    matmul(matrix, matrix).block_until_ready()
    times: list[float] = []
    while sum(times) < _MEASURING_SECONDS:
        start = time.perf_counter()
        matmul(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
