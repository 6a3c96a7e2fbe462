"""Steps that need more memory than there is.

A run that fails for memory has already taken the buffers that it overwrites, on every platform. So
the need is compared with the free memory first.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import targets
from torch_xlaplugin._executor.compile.compiler import Compiler
from torch_xlaplugin._executor.compile.programs import Needs, needs_of
from torch_xlaplugin._lowering.ir import storage
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._runtime import client, placements, world


def _devices() -> Sequence[Any]:
    device = client.device()
    return device.client.local_devices() if placements.is_sharded() else [device]


def find(needs: Needs | None, released: int = 0) -> MemoryError | None:
    """The error of a run that would not fit, even once `released` bytes have been freed."""
    if needs is None:
        return None
    platform, devices = client.platform(), _devices()
    released //= len(devices)
    for device in devices:
        free = platform.free_if_too_little(device, needs.allocated - released, needs.arguments)
        if free is not None:
            return MemoryError(
                f"The step needs {needs.allocated:,} bytes beside its inputs, and "
                f"{free + released:,} are free. It has not run."
            )
    return None


def _overwritten(graph: RecordedGraph, value: int) -> int | None:
    """The value that eager would have changed in place to make this one."""
    node = graph.nodes[graph.makers[value]]
    if not isinstance(node.call, Call):
        if not isinstance(node.call, storage.Access) or node.call.kind != storage.WRITE:
            return None
        return node.operands[-1 if isinstance(node.call, storage.Restore) else 0]
    results = node.results[: -1 if node.call.checks else None]  # The last is then a flag.
    for write, result in zip(node.call.writes[::-1], results[::-1], strict=False):
        if result == value and write.operand in node.call.reads and not write.resize:
            return node.operands[node.call.reads.index(write.operand)]
    return None


def _failing_node(graph: RecordedGraph, free: int) -> int:
    """The first node at which eager would need more than `free` bytes, or else its peak."""
    owners: dict[int, int] = {}  # For a view or a change in place, the value that has the memory.
    last_uses: dict[int, int] = {}
    for node in graph.nodes:
        for value in node.results:
            is_view = isinstance(node.call, storage.Access) and node.call.kind == storage.READ
            source = node.operands[0] if is_view else _overwritten(graph, value)
            owners[value] = value if source is None else owners.get(source, source)
        last_uses |= {owners.get(v, v): node.number for v in (*node.operands, *node.results)}
    last_uses |= dict.fromkeys((owners[value] for value in graph.outputs), len(graph.nodes))
    changes = np.zeros(len(graph.nodes) + 2)
    for value, last in last_uses.items():
        if value >= 0:
            size = graph.values[value].size * graph.values[value].dtype.itemsize
            changes[graph.makers[value]] += size
            changes[last + 1] -= size
    return int(changes.cumsum().clip(max=free + 1).argmax())


def _values_before(graph: RecordedGraph, end: int, outputs: Sequence[int]) -> dict[int, int]:
    """Maps each output to its tensor's value before node `end`, unless that is an input."""
    found = {}
    for output in outputs:
        value: int | None = graph.outputs[output]
        while value is not None and value >= 0 and graph.makers[value] >= end:
            value = _overwritten(graph, value)
        if value is not None and value >= 0:
            found[output] = value
    return found


def _run(
    graph: RecordedGraph, launch: _C.Launch, outputs: Sequence[int], builds: Compiler
) -> Sequence[Any] | None:
    """Runs `graph`, a prefix of the launch's graph that gives earlier values for `outputs`."""
    inputs, request = launch.inputs(), None
    if placements.is_sharded():
        whole = targets.request(launch, inputs)
        marks = ((outputs.index(output), spec) for output, spec in whole.marks if output in outputs)
        request = whole._replace(marks=tuple(marks))
    target = targets.choose(graph, request)
    executable = builds.builder(target, graph.constants(launch.scalars), [])
    if find(needs_of(executable)):
        return None
    *results, failures = jax.block_until_ready(executable(*target.arguments(launch, inputs)))
    return None if failures.any() else results


def results_before(
    graph: RecordedGraph, launch: _C.Launch, outputs: Sequence[int], builds: Compiler
) -> dict[int, Any]:
    """For these outputs, what eager would have had in them when it ran out of memory.

    That saves the weights of a model that is initialised in its first step.
    """
    is_shared = placements.is_sharded() and world.current().size > 1
    if is_shared or launch.input_errors():
        return {}
    free = client.platform().free_if_too_little(client.device(), sys.maxsize) or sys.maxsize
    end = _failing_node(graph, free * len(_devices()))
    end = min([end, *(node.number for node in graph.collectives)])
    while wanted := _values_before(graph, end, outputs):
        prefix = graph.before(end, list(wanted.values()))
        # It may not fit either, or a failed run may have taken an input.
        with contextlib.suppress(RuntimeError, ValueError), jax.enable_x64(True):
            if results := _run(prefix, launch, list(wanted), builds):
                return dict(zip(wanted, results, strict=True))
        end //= 2
    return {}
