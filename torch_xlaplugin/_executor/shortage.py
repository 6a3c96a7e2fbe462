"""Steps that need more memory than there is."""

import functools
import re
import resource
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax

from torch_xlaplugin._executor import client, compiler, partitioning, placements
from torch_xlaplugin._extension import _C
from torch_xlaplugin._lowering.graph import Graph


@functools.cache
def _host_bytes() -> int:
    sizes = re.findall(r"(?:Mem|Swap)Total:\s*(\d+)", Path("/proc/meminfo").read_text())
    total, limit = 1024 * sum(map(int, sizes)), resource.getrlimit(resource.RLIMIT_AS)[0]
    return total if limit == resource.RLIM_INFINITY else min(total, limit)


def check(footprint: int | None) -> None:
    """The CPU platform would find out only after it had taken the state that the step overwrites."""
    if footprint and footprint > _host_bytes() and client.device().platform == "cpu":
        raise MemoryError(f"The step needs {footprint:,} bytes, and there are {_host_bytes():,}.")


def results_before(graph: Graph, launch: _C.Launch, kept: Container[int]) -> dict[int, Any]:
    """By output, what eager would have computed before the step's largest allocation failed."""
    results = [(i, result) for i, node in enumerate(graph.nodes) for result in node.call.results]
    end, _ = max(results, key=lambda r: r[1].size * r[1].dtype.itemsize, default=(0, None))
    wanted = {i: v for i, v in enumerate(graph.outputs) if results[v][0] < end and i not in kept}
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
