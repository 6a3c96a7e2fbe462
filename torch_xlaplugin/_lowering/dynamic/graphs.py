"""Makes the graph of a bucket from a template. Its shapes are fixed, as the passes need them."""

import functools
import hashlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.dynamic import (  # noqa: F401 (they register their rules)
    arithmetic,
    indexing,
    kernels,
    movement,
    windows,
)
from torch_xlaplugin._lowering.dynamic.buckets import MAX_SIZES, Axis, Bucket, extent_of, size_of
from torch_xlaplugin._lowering.dynamic.interpreter import evaluate
from torch_xlaplugin._lowering.dynamic.padded import Padded, Padder, is_static, plain
from torch_xlaplugin._lowering.dynamic.templates import Dynamic, Template, reason
from torch_xlaplugin._lowering.ir.call import INT, Scalars
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph, Inserted, Node
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph

Axes = tuple[Axis, ...]

_SIZES = ShapeDtypeStruct((MAX_SIZES,), INT)


def _spec(axes: Axes, dtype: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(tuple(map(extent_of, axes)), dtype)


class _PaddedCall(NamedTuple):
    call: Inserted  # Its last operand is the vector of true sizes.
    results: list[Axes]


def _padded_call(dynamic: Dynamic, layouts: Sequence[Axes], bucket: Bucket) -> _PaddedCall:
    call, found = dynamic.call, list[Axes]()
    numbers = [ShapeDtypeStruct((), dtype) for dtype in call.scalars] if call.computes else []

    def run(arrays: Sequence[Array], scalars: Scalars) -> Emitted:
        operands = [*map(Padded, arrays[:-1], layouts), *map(plain, scalars)]
        results = evaluate(padder := Padder(bucket, arrays[-1]), dynamic.jaxpr, operands)
        found[:] = found or [x.axes for x in results[: len(call.results)]]
        # JAX may trace again, when the bucket has learnt other layouts. Readers expect the first.
        results[: len(found)] = map(padder.like, results[: len(found)], found)
        return [x.array for x in results[: len(found)]], [x.array for x in results[len(found) :]]

    run.__name__ = call.name.replace("::", "_")
    jitted = jax.jit(run)
    specs = [*map(_spec, layouts, (x.dtype for x in call.operands)), _SIZES]
    jitted.trace(specs, numbers)
    return _PaddedCall(
        Inserted(
            call.name,
            list(map(_spec, found, (x.dtype for x in call.results))),
            lambda arrays, scalars: jitted(list(arrays), list(scalars[: len(numbers)])),
            specs,
            call.computes,
            call.checks,
            call.random,
        ),
        list(found),
    )


def _laid_out(bucket: Bucket, old: Axes, new: Axes, arrays: Sequence[Array], _: Any) -> Emitted:
    return [Padder(bucket, arrays[1]).like(Padded(arrays[0], old), new).array], []


class PaddedGraph(RecordedGraph):
    """Has a node for each of the template's, and takes the true sizes as one more input.

    Its inputs and outputs have all their padding at the end of each axis.
    """

    def __init__(self, template: Template, bucket: Bucket, stored: Sequence[Sequence[int]]) -> None:
        """`stored` has the padded shapes in which the inputs of the latest run have come."""
        exact = template.graph
        vars(self).update(vars(exact))
        self.is_inconsistent = False  # Two nodes disagree on how a value's sizes vary.
        self.template, self.bucket, self.refusals = template, bucket, dict(template.refusals)
        self.varying = sorted({*exact.varying, *template.varying})
        self.values, self.inputs = list(exact.values), [*exact.inputs, _SIZES]
        self._layouts: dict[int, Axes] = {}
        self._calls: dict[Any, _PaddedCall] = {}
        self.nodes = list(map(self._padded, exact.nodes))
        self.collectives = [self.nodes[node.number] for node in exact.collectives]
        # These nodes change the layouts of inputs and of outputs.
        self._opening: list[Node] = []
        self._closing: list[Node] = []
        if not (self.refusals or self.is_inconsistent):
            self._adapt(stored)
        described = repr((exact.hash, sorted(bucket.limits.values()), self.inputs)).encode()
        self.hash = hashlib.blake2b(described, digest_size=16).hexdigest()

    @property
    def exact(self) -> RecordedGraph:
        return self.template.graph

    def _moving(self, value: int, dtype: Any, old: Axes, new: Axes) -> Node:
        emit = functools.partial(_laid_out, self.bucket, old, new)
        call = Inserted("xla::lay_out", [_spec(new, dtype)], emit, [_spec(old, dtype), _SIZES])
        jax.eval_shape(emit, call.operands, ())  # The bucket learns which sizes it reads.
        result = len(self.values) + len(self._opening) + len(self._closing)
        return Node(-1, call, [value, ~(len(self.inputs) - 1)], [result])

    def _adapt(self, stored: Sequence[Sequence[int]]) -> None:
        """Takes an input with more padding as it is, since its maker is likely to go on so."""
        larger: dict[ShapeDtypeStruct, Sequence[int]] = {}
        for spec, shape in zip(self.inputs, stored, strict=False):
            if shape and tuple(shape) != spec.shape and all(map(operator.ge, shape, spec.shape)):
                larger.setdefault(spec, shape)

        def outside(axes: Axes, dtype: Any) -> Axes:
            """An output like such an input may be that input next time, as a cache is."""
            compact = tuple(self.bucket.compact(size_of(axis)) for axis in axes)
            pairs = zip(compact, larger.get(_spec(compact, dtype), ()), strict=False)
            wider = (a if is_static(a) else (a[0]._replace(extent=n),) for a, n in pairs)
            return tuple(wider) or compact

        for value in filter(self._is_padded, [*range(-len(stored), 0), *self.outputs]):
            specs, place = (self.inputs, ~value) if value < 0 else (self.values, value)
            own, dtype = self._layouts[value], specs[place].dtype
            if (other := outside(own, dtype)) != own:
                specs[place] = _spec(other, dtype)
                if value < 0:
                    self._opening.append(self._moving(value, dtype, other, own))
                else:
                    self._closing.append(self._moving(value, dtype, own, other))

    def _is_padded(self, value: int) -> bool:
        return bool(Padded(None, self._layouts.get(value, ())).dynamic)

    def padding(self) -> _C.Padding:
        def shapes(values: Iterable[int]) -> list[tuple[int, ...]]:
            specs = ((v, self.inputs[~v] if v < 0 else self.values[v]) for v in values)
            return [spec.shape if self._is_padded(value) else () for value, spec in specs]

        return _C.Padding(shapes(~i for i in range(len(self.inputs) - 1)), shapes(self.outputs))

    def input_patterns(self) -> list[tuple[int | None, ...]]:
        """The shape of each padded input, with None for a dynamic size."""
        padded = (
            axes for value, axes in self._layouts.items() if value < 0 and self._is_padded(value)
        )
        return [
            tuple(axis[0].size if is_static(axis) else None for axis in axes) for axes in padded
        ]

    def added_output_bytes(self) -> int:
        pairs = ((self.values[value], self.exact.values[value]) for value in self.outputs)
        return sum((padded.size - own.size) * own.dtype.itemsize for padded, own in pairs)

    def true_sizes(self, registers: Sequence[int]) -> np.ndarray:
        """The last input, in a run that has these values of the template's sizes."""
        vector = np.zeros(MAX_SIZES, INT)
        vector[: len(self.bucket.slots)] = [registers[each] for each in self.bucket.slots]
        return vector

    def _compact(self, spec: ShapeDtypeStruct) -> Axes:
        return tuple(map(self.bucket.compact, spec.shape))

    def _padded(self, node: Node) -> Node:
        dynamic = self.template.dynamic.get(node.number)
        if node.number in self.refusals:
            return node
        try:
            for value, spec in zip(node.operands, (dynamic or node).call.operands, strict=True):
                if value not in self._layouts:
                    self._layouts[value] = self._compact(spec)
                self.is_inconsistent |= Padded(None, self._layouts[value]).shape != spec.shape
                if value < 0:
                    self.inputs[~value] = _spec(self._layouts[value], spec.dtype)
            if not dynamic:
                self._layouts |= zip(
                    node.results, map(self._compact, node.call.results), strict=True
                )
                return node
            layouts = [self._layouts[value] for value in node.operands]
            if (key := (id(dynamic), repr(layouts))) not in self._calls:
                self._calls[key] = _padded_call(dynamic, layouts, self.bucket)
        except Exception as error:
            self.refusals[node.number] = reason(node, error)
            return node
        call, results = self._calls[key]
        self._layouts |= zip(node.results, results, strict=True)
        for value, spec in zip(node.results, call.results, strict=True):
            self.values[value] = spec
        return node._replace(call=call, operands=[*node.operands, ~(len(self.inputs) - 1)])

    def bind(self, scalars: Scalars, numbered: bool = False) -> Graph:
        inputs, outputs = (
            {node.operands[0]: node.results[0] for node in nodes}
            for nodes in (self._opening, self._closing)
        )
        nodes = [*self._opening, *(node.reading(inputs) for node in self.nodes), *self._closing]
        return super().bind(scalars, numbered).with_nodes(nodes, outputs)
