"""A graph with a variable in place of each size that differs between its samples."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from torch_xlaplugin._lowering.frontend.precedents import Substitution
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Node
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.sizes import Scope, from_bits
from torch_xlaplugin._lowering.ir.storage import Access

_log = logging.getLogger("torch_xlaplugin.shapes")


class Sample(NamedTuple):
    """What differs between the runs of one sequence of forms."""

    sizes: np.ndarray  # Those of each node's form, one after another.
    scalars: np.ndarray


class Dynamic(NamedTuple):
    """A call whose shapes have variables."""

    call: Call | Access
    jaxpr: ClosedJaxpr  # From its operands and scalars to its results and its checks' flags.


def _recorded(node: Node) -> Call | Access:
    assert isinstance(node.call, Call | Access)
    return node.call


class Template:
    def __init__(self, graph: RecordedGraph, samples: Sequence[Sample]) -> None:
        """The last sample is that of `graph`."""
        self.graph, self.scope = graph, Scope(len(samples))
        self.dynamic: dict[int, Dynamic] = {}  # By the node's index, as is the next.
        self.refusals: dict[int, str] = {}  # Why it cannot have dynamic sizes.

        table = np.stack([np.concatenate(sample) for sample in samples], 1)
        first_scalar = len(samples[0].sizes)
        differs = (table != table[:, -1:]).any(1)
        self.varying = set(np.flatnonzero(differs[first_scalar:]).tolist())
        is_size = np.arange(len(table)) < first_scalar
        # Of the scalars, only the offset of a dynamic view counts as a size.
        spans = list(self._spans())
        for node, span in zip(graph.nodes, spans, strict=True):
            if isinstance(node.call, Access) and differs[span].any():
                is_size[first_scalar:][node.scalars] = True
                self.varying.update(range(node.scalars.start, node.scalars.stop))

        self.offsets = np.flatnonzero(is_size[first_scalar:])
        self._fixed = np.flatnonzero(is_size & ~differs)
        self._fixed_values = table[self._fixed, -1]
        self._free = np.flatnonzero(is_size & differs)
        values, firsts, which = np.unique(table[self._free], True, True, axis=0)
        self._sources = self._free[firsts]  # Where a run has each variable's value.
        self._copies = self._sources[which.ravel()]
        self.variables = [self.scope.variable(row) for row in values.tolist()]
        sizes: list[Any] = table[:, -1].tolist()
        for place, variable in zip(self._free.tolist(), which.ravel().tolist(), strict=True):
            sizes[place] = self.variables[variable]

        self._calls: dict[Any, Any] = {}
        traced: dict[Any, Dynamic | str] = {}
        for node, span in zip(graph.nodes, spans, strict=True):
            if differs[span].any():
                offsets = sizes[first_scalar:][node.scalars] if not node.call.computes else []
                if (key := (_recorded(node).form.name, repr([sizes[span], offsets]))) not in traced:
                    traced[key] = self._traced(node, sizes[span], offsets)
                found = traced[key]
                if isinstance(found, str):
                    self.refusals[node.number] = found
                else:
                    self.dynamic[node.number] = found

    def _spans(self) -> Iterator[slice]:
        end = 0
        for node in self.graph.nodes:
            yield slice(end, end := end + len(_recorded(node).form.sizes))

    def _traced(self, node: Node, sizes: Sequence[Any], offsets: Sequence[Any]) -> Dynamic | str:
        try:
            call = Substitution(sizes, self._calls).call(_recorded(node))
            fixed = [from_bits(offset, np.dtype(np.int64), is_operand=False) for offset in offsets]
            scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in call.scalars[len(fixed) :]]
            emit = jax.make_jaxpr(lambda arrays, scalars: call.emit(arrays, [*fixed, *scalars]))
            return Dynamic(call, emit(call.operands, scalars))
        except Exception as error:  # Lowerings and JAX refuse a dynamic size in many ways.
            return reason(node, error)

    def registers(self, sample: Sample) -> list[int] | None:
        """The value of each size in a run, or None if the template does not hold for it."""
        row = np.concatenate(sample)
        if (row[self._fixed] != self._fixed_values).any():
            return None
        if (row[self._free] != row[self._copies]).any():
            return None
        given = zip(self.variables, row[self._sources].tolist(), strict=True)
        return self.scope.evaluate({size.register: value for size, value in given})


def reason(node: Node, error: Exception) -> str:
    _log.debug("%s has no dynamic sizes", node.call.name, exc_info=True)
    first_line = str(error).partition("\n")[0]
    return f"{node.call.name} has no rule for dynamic sizes ({first_line or type(error).__name__})"
