"""Runs on the host a small graph that only joins tensors.

A loop that collects its results with `torch.cat`, as an evaluation does, makes a new shape at every
batch. Copying them takes less time than compiling a program that will run once.
"""

import math
from collections import deque

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from torch_xlaplugin._base import statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Inserted
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.specs import Layout
from torch_xlaplugin._lowering.ir.storage import Access
from torch_xlaplugin._runtime import placements, transfers

# Sending this much to the host and back takes about as long as the quickest compile.
MAX_BYTES = 32 << 20
_MAX_KEY_BYTES = 1024

# A graph that keeps coming back is worth its compile, after which nothing has to wait for it.
_MAX_REPEATS = 8


def _is_move(call: Call | Access | Inserted, scalars: list[np.generic]) -> bool:
    """Whether the call gives only bits that it was given, so that NumPy must agree with XLA."""
    if len({spec.dtype for spec in (*call.operands, *call.results)}) != 1:
        return False
    if isinstance(call, Access):
        # A write through overlapping elements has no one answer.
        is_read = call.name == "xla::read_view"
        return (is_read or (bool(call.operands) and call.is_block)) and not (call.conj or call.neg)
    if call.name == "aten::new_full" and len(scalars) == 1:
        with np.errstate(all="ignore"):
            return bool(scalars[0].astype(call.results[0].dtype) == scalars[0])
    return call.name == "aten::cat"


def find(launch: _C.Launch, recent: deque[bytes]) -> RecordedGraph | None:
    """The launch's graph, if the host should run it. `recent` has the keys of those it has run."""
    key = launch.key
    if placements.is_spmd():
        return None  # The host would gather the shards, and lose the results' marks.
    if len(key) > _MAX_KEY_BYTES or recent.count(key) >= _MAX_REPEATS:
        return None
    graph = RecordedGraph(launch)
    scalars = graph.constants(launch.scalars)
    specs = [*graph.inputs, *graph.values]
    suits = (
        graph.inputs
        and not all(isinstance(node.call, Access) for node in graph.nodes)
        and all(_is_move(node.call, scalars[node.scalars]) for node in graph.nodes)
        and sum(spec.size * spec.dtype.itemsize for spec in specs) <= MAX_BYTES
    )
    return graph if suits else None


def _view(storage: np.ndarray, layout: Layout, offset: int) -> np.ndarray:
    strides = [stride * storage.itemsize for stride in layout.strides]
    return as_strided(storage[offset:], layout.shape, strides)


def _access(call: Access, operands: list[np.ndarray], offset: int) -> np.ndarray:
    base, *written = operands
    # As raw bytes, since `as_strided` knows only NumPy's own dtypes.
    raw = np.dtype((np.void, base.itemsize))
    storage = np.empty(math.prod(call.base.shape), raw)
    _view(storage, call.base, 0)[...] = base.view(raw)
    if written:
        _view(storage, call.view, offset)[...] = written[0].view(raw)
    result = _view(storage, call.base, 0) if written else _view(storage, call.view, offset)
    return result.copy().view(base.dtype)


def _result(
    call: Call | Access | Inserted, operands: list[np.ndarray], scalars: list[np.generic]
) -> np.ndarray:
    spec = call.results[0]
    if isinstance(call, Access):
        return _access(call, operands, scalars[0].item())
    assert isinstance(call, Call)
    if call.name == "aten::new_full":
        return np.full(spec.shape, scalars[0].astype(spec.dtype))
    # torch lets a 1-dim tensor with no elements join any other.
    parts = [part for part in operands if part.size]
    return np.concatenate(parts, call.arguments[1]) if parts else np.empty(spec.shape, spec.dtype)


def run(launch: _C.Launch, graph: RecordedGraph) -> list[jax.Array]:
    """The outputs, on the device. The inputs must be finished and have no poison."""
    inputs = list(map(transfers.fetch, launch.inputs(), (spec.shape for spec in graph.inputs)))
    scalars = graph.constants(launch.scalars)
    values: list[np.ndarray] = []
    for node in graph.nodes:
        operands = [values[v] if v >= 0 else inputs[~v] for v in node.operands]
        values.append(_result(node.call, operands, scalars[node.scalars]))
    statistics.count("JoinedOnHost")
    return [transfers.upload(values[v]) for v in graph.outputs]
