"""What `XLA_OFFLOAD` keeps in the host's memory, and how a program streams Adam's state from it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from torch_xlaplugin._base import settings
from torch_xlaplugin._executor.compile.packed_buffers import Step
from torch_xlaplugin._lowering.ir import work
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.passes.recomputation import HOST_MEMORY
from torch_xlaplugin._runtime import client, placements

_KINDS = frozenset({"activations", "optimizer"})
_MIN_BYTES = 1 << 20  # A smaller transfer costs mostly its latency.


def chosen() -> frozenset[str]:
    return settings.names("XLA_OFFLOAD", "kind of tensor that can be offloaded", _KINDS)


def has_state() -> bool:
    """Whether an optimizer's state may be on the host."""
    return "optimizer" in chosen() and not (client.platform().is_host or placements.is_sharded())


def zeros(spec: jax.ShapeDtypeStruct) -> jax.Array | None:
    """An optimizer's first state, if it belongs on the host. The device may have no room for it."""
    if not has_state() or work.bytes_of(spec) < _MIN_BYTES:
        return None
    there = make_single_device_sharding(client.device(), memory_kind=HOST_MEMORY)
    with jax.enable_x64(True):
        return jax.device_put(np.zeros(spec.shape, spec.dtype), there)


class HostState(NamedTuple):
    """The inputs and outputs of a program that are in the host's memory, by position."""

    inputs: frozenset[int]
    outputs: frozenset[int]

    def wrap(self, step: Step) -> Step:
        @functools.wraps(step)
        def streaming_step(*arguments: jax.Array) -> Sequence[jax.Array]:
            results = step(*_moved(arguments, self.inputs, jax.memory.Space.Device))
            return _moved(results, self.outputs, jax.memory.Space.Host)

        return streaming_step


def _moved(arrays: Sequence[jax.Array], which: frozenset[int], space: Any) -> tuple[jax.Array, ...]:
    return tuple(jax.device_put(x, space) if i in which else x for i, x in enumerate(arrays))


def host_state(graph: RecordedGraph) -> HostState | None:
    """With the setting every program has one, since any input may come from the host."""
    if not has_state():
        return None
    moments = set[int]()
    for node in graph.nodes:
        if isinstance(call := node.call, Call) and call.name.startswith("aten::_fused_adam"):
            values = dict(zip(call.reads, node.operands, strict=True))
            large = (
                x for xs in call.arguments[2:5] for x in xs if work.bytes_of(x.spec) >= _MIN_BYTES
            )
            moments.update(~values[x.index] for x in large if x.index in values)
    outputs = frozenset(output for output, index in enumerate(graph.donated) if index in moments)
    return HostState(frozenset(graph.donated[output] for output in outputs), outputs)
