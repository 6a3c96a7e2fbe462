"""The executable of a dry run with `--no-compute`, whose results have shapes only."""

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

_MAX_COMPUTED_ELEMENTS = 1 << 20

is_in_use = False


class _ShardedZeros(np.ndarray):
    """Has the sharding that it would have on the GPUs, since the next program depends on that."""

    sharding: Any


def _is_small_integer(spec: jax.ShapeDtypeStruct) -> bool:
    """Such values are really computed: a script may branch on them, as DDP's handshake does."""
    return not jnp.issubdtype(spec.dtype, jnp.inexact) and spec.size <= _MAX_COMPUTED_ELEMENTS


def _is_computed(node: Node) -> bool:
    return all(map(_is_small_integer, (*node.call.operands, *node.call.results)))


def computes_all(graph: RecordedGraph) -> bool:
    return all(map(_is_computed, graph.nodes))


class _IntegerPart(RecordedGraph):
    """A graph that computes only its small integers, while the other nodes give zeros.

    Choosing by node makes all ranks send the same messages, wherever each of them cuts.
    """

    def __init__(self, graph: RecordedGraph) -> None:
        vars(self).update(vars(graph))
        whole = graph.bind(())  # A padded graph adds nodes here.
        made_by = {value: node for node in whole.nodes for value in node.results}
        makers = (made_by[value] for value in whole.outputs)
        self.taken = [index for index, spec in enumerate(graph.inputs) if _is_small_integer(spec)]
        self.given = [output for output, node in enumerate(makers) if _is_computed(node)]
        self.inputs = [graph.inputs[index] for index in self.taken]
        self.outputs = [whole.outputs[output] for output in self.given]
        self.donated = []
        renamed = {~index: ~position for position, index in enumerate(self.taken)}
        self.nodes = [_without_floats(node).reading(renamed) for node in whole.nodes]
        # The last token feeds a flag, so that XLA keeps collectives whose results are unused.
        flag = Inserted("xla::flag", [], lambda x, _: ([], [(x[0] != 0).any()]))
        self.nodes += [Node(-1, flag, node.results[-1:], []) for node in graph.collectives[-1:]]


def _without_floats(node: Node) -> Node:
    call = node.call
    if _is_computed(node) and isinstance(call, Restore):  # No check fails, so no rollback.
        return node.emitted_by(lambda x, _: ([x[-1]], []))
    if _is_computed(node):
        return node.emitted_by(lambda x, scalars: (call.emit(x, scalars)[0], []))
    results = zip(node.results, call.results, strict=True)
    kept = {value: spec for value, spec in results if _is_small_integer(spec)}

    def emit(token: Sequence[jax.Array], _: Scalars) -> Emitted:
        zeros = [jnp.zeros(spec.shape, spec.dtype) for spec in kept.values()]
        return [*zeros[: len(kept) - len(token)], *token], []

    # A collective passes its token on, which keeps the other collectives in order.
    token = node.operands[:1] if call.name == COLLECTIVE else []
    zeros_call = Inserted("xla::zeros", [*kept.values()], emit)
    return Node(node.number, zeros_call, token, [*kept])


class Executable:
    """Computes small integers, and returns zeros that take no memory otherwise. No check fails."""

    def __init__(
        self, target: Target, constants: Scalars, packs: Sequence[np.ndarray], for_gpu: Any
    ) -> None:
        self._outputs, self._inputs = _zero_outputs(target, for_gpu), len(target.graph.inputs)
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


def _zero_outputs(target: Target, for_gpu: Any) -> list[np.ndarray]:
    """`for_gpu` is the GPU's executable, or None on a rank that `--rank` leaves out."""
    if for_gpu is None:
        # The programs of a job with several ranks have no packed buffer, so the graph is enough.
        graph = target.graph
        status = np.zeros(max(len(graph.checks), 1), bool)
        return [*(zeros(graph.values[value]) for value in graph.outputs), status]
    outputs: list[Any] = list(map(zeros, for_gpu.out_info))
    if isinstance(target, Sharded):
        outputs = [output.view(_ShardedZeros) for output in outputs]
        for output, on_gpus in zip(outputs, for_gpu.output_shardings, strict=True):
            output.sharding = placements.sharding_of(placements.spec_of(on_gpus))
    return outputs
