"""Stands in for an executable where a dry run computes nothing."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_xlaplugin._executor.compile import compiler
from torch_xlaplugin._executor.compile.targets import Sharded, Target
from torch_xlaplugin._lowering.ir.call import Scalars
from torch_xlaplugin._lowering.ir.graph import Emitted, Inserted, Node
from torch_xlaplugin._lowering.ir.recorded import COLLECTIVE, RecordedGraph
from torch_xlaplugin._lowering.ir.storage import Restore
from torch_xlaplugin._runtime import placements

_MAX_STEERING_ELEMENTS = 1 << 20

is_in_use = False


class _Spread(np.ndarray):
    """Remembers how the GPUs would hold it, on which the next program depends."""

    sharding: Any


def _steers(spec: jax.ShapeDtypeStruct) -> bool:
    """Small work on integers alone, such as DDP's handshake, decides what a script does next."""
    return not jnp.issubdtype(spec.dtype, jnp.inexact) and spec.size <= _MAX_STEERING_ELEMENTS


def _is_computed(node: Node) -> bool:
    return all(map(_steers, (*node.call.operands, *node.call.results)))


def computes_all(graph: RecordedGraph) -> bool:
    return all(map(_is_computed, graph.nodes))


class _IntegerPart(RecordedGraph):
    """The other nodes give zeros. So all ranks send the same messages, wherever each one cuts."""

    def __init__(self, graph: RecordedGraph) -> None:
        vars(self).update(vars(graph))
        makers = (graph.nodes[graph.makers[value]] for value in graph.outputs)
        self.taken = [index for index, spec in enumerate(graph.inputs) if _steers(spec)]
        self.given = [output for output, node in enumerate(makers) if _is_computed(node)]
        self.inputs = [graph.inputs[index] for index in self.taken]
        self.outputs = [graph.outputs[output] for output in self.given]
        self.donated = []
        renamed = {~index: ~position for position, index in enumerate(self.taken)}
        self.nodes = [_without_floats(node).reading(renamed) for node in graph.nodes]
        # As a flag, the last token keeps XLA from dropping a message that has no reader here.
        flag = Inserted("xla::flag", [], lambda x, _: ([], [(x[0] != 0).any()]))
        self.nodes += [Node(-1, flag, node.results[-1:], []) for node in graph.collectives[-1:]]


def _without_floats(node: Node) -> Node:
    call = node.call
    if _is_computed(node) and isinstance(call, Restore):  # No check fails.
        return node.emitted_by(lambda x, _: ([x[-1]], []))
    if _is_computed(node):
        return node.emitted_by(lambda x, scalars: (call.emit(x, scalars)[0], []))
    kept = {v: spec for v, spec in zip(node.results, call.results, strict=True) if _steers(spec)}

    def emit(token: Sequence[jax.Array], _: Scalars) -> Emitted:
        zeros = [jnp.zeros(spec.shape, spec.dtype) for spec in kept.values()]
        return [*zeros[: len(kept) - len(token)], *token], []

    # A collective passes its token on, which keeps the others in order.
    token = node.operands[:1] if call.name == COLLECTIVE else []
    return Node(node.number, Inserted("xla::zeros", [*kept.values()], emit), token, [*kept])


class Executable:
    """Gives zeros that take no memory, but for small integers. No check fails."""

    def __init__(
        self,
        target: Target,
        constants: Scalars,
        packs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
    ) -> None:
        self._outputs, self._inputs = outputs, len(target.graph.inputs)
        self._part, self._compiled = _IntegerPart(target.graph), None
        has_work = self._part.given or any(map(_is_computed, target.graph.collectives))
        if has_work and not (target.packing_plan or isinstance(target, Sharded)):
            target = copy.copy(target)
            target.graph = self._part
            lowered = compiler.lower(target, constants, packs)
            self._compiled = lowered.compile(compiler.options(target))

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if not self._compiled:
            return self._outputs
        taken = [arguments[index] for index in self._part.taken]
        results = self._compiled(*taken, *arguments[self._inputs :])
        computed = dict(zip(self._part.given, jax.block_until_ready(results), strict=False))
        return [computed.get(output, zero) for output, zero in enumerate(self._outputs)]

    def as_text(self) -> str:
        return ""

    def cost_analysis(self) -> None:
        return None

    def memory_analysis(self) -> None:
        return None


def zeros(spec: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def _spread(array: np.ndarray, on_gpus: Any) -> np.ndarray:
    spread = array.view(_Spread)
    spread.sharding = placements.sharding_of(placements.spec_of(on_gpus))
    return spread


def of_compiled(target: Target, compiled: Any) -> list[np.ndarray]:
    outputs = list(map(zeros, compiled.out_info))
    is_sharded = isinstance(target, Sharded)
    return list(map(_spread, outputs, compiled.output_shardings)) if is_sharded else outputs


def of_graph(graph: RecordedGraph) -> list[np.ndarray]:
    """For a rank of a job, whose programs have no bundle."""
    status = np.zeros(max(len(graph.checks), 1), bool)
    return [*(zeros(graph.values[value]) for value in graph.outputs), status]
