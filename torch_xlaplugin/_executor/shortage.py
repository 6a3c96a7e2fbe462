"""Steps that need more memory than there is."""

import functools
import re
import resource
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import compiler, partitioning
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._runtime import client, placements


@functools.cache
def _host_bytes() -> int:
    sizes = re.findall(r"(?:Mem|Swap)Total:\s*(\d+)", Path("/proc/meminfo").read_text())
    total, limit = 1024 * sum(map(int, sizes)), resource.getrlimit(resource.RLIMIT_AS)[0]
    return total if limit == resource.RLIM_INFINITY else min(total, limit)


def check(footprint: int | None) -> None:
    """The CPU platform finds out only after it has taken the state that the step overwrites."""
    if footprint and footprint > _host_bytes() and client.device().platform == "cpu":
        raise MemoryError(f"The step needs {footprint:,} bytes, and there are {_host_bytes():,}.")


def results_before(graph: Graph, launch: _C.Launch, kept: Container[int]) -> dict[int, Any]:
    """By output, what eager would have computed before the step's largest allocation failed."""
    sizes = [spec.size * spec.dtype.itemsize for spec in graph.values]
    end = graph.makers[sizes.index(max(sizes))] if sizes else 0
    wanted = {i: v for i, v in enumerate(graph.outputs) if graph.makers[v] < end and i not in kept}
    if not wanted or graph.collectives or placements.is_sharded() or launch.input_errors():
        return {}
    target = partitioning.Target(graph.before(end, list(wanted.values())), [client.device()])
    try:
        with jax.enable_x64(True):
            executable = compiler.builder(target, graph.constants(launch.scalars), [])
            inputs = target.arguments(launch, launch.inputs())
            *outputs, failures = jax.block_until_ready(executable(*inputs))
    except (RuntimeError, ValueError):  # It does not fit either, or the failed run took an input.
        return {}
    return {} if failures.any() else dict(zip(wanted, outputs, strict=True))
