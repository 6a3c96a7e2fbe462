"""Builds the `Call` of an operator: from a lowering, a related operator, or a decomposition."""

import dataclasses
import itertools
import weakref
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import OpOverload

from torch_xlaplugin._lowering.frontend import decompositions, handwritten, precedents, schemas
from torch_xlaplugin._lowering.frontend.inference import Objection, infer
from torch_xlaplugin._lowering.frontend.registry import DECOMPOSITIONS, LOWERINGS, has_kernel
from torch_xlaplugin._lowering.ir import checks, forms
from torch_xlaplugin._lowering.ir.call import (
    Body,
    Call,
    Results,
    Values,
    Write,
    fit,
    is_deterministic,
    resized_body,
)
from torch_xlaplugin._lowering.ir.recorded import COLLECTIVE
from torch_xlaplugin._lowering.ir.specs import (
    JAX_DTYPES,
    Argument,
    Arguments,
    Layout,
    NotLowerable,
    Number,
    Operand,
    Returned,
    leaves,
    map_leaves,
)

# Equal calls must share an id for as long as a plan or a program uses it.
_calls: weakref.WeakValueDictionary[tuple[Any, ...], Call] = weakref.WeakValueDictionary()

# Decompositions can be circular: `masked_fill` is `masked_fill_` on a clone, and the reverse.
_decomposing: ContextVar[frozenset[tuple[OpOverload, str]]] = ContextVar(
    "decomposing", default=frozenset()
)
_MAX_DEPTH = 12


def is_own(op: OpOverload) -> bool:
    return op in LOWERINGS or op in DECOMPOSITIONS


def _check_dtypes(items: Any) -> None:
    for item in leaves(items):
        dtype = item.dtype if isinstance(item, Layout | Number) else item
        if isinstance(dtype, torch.dtype) and dtype not in JAX_DTYPES:
            raise NotLowerable(f"XLA has no {dtype}")


def _decomposed(op: OpOverload, arguments: Arguments, layouts: list[Returned] | None) -> Body:
    outer = _decomposing.get()
    attempt = op, repr([item.shape for item in leaves(arguments) if isinstance(item, Operand)])
    if attempt in outer or len(outer) >= _MAX_DEPTH:
        raise NotLowerable(f"The decomposition of {op} leads back to it")
    token = _decomposing.set(outer | {attempt})
    try:
        return decompositions.body(op, arguments, layouts)
    finally:
        _decomposing.reset(token)


@dataclasses.dataclass(frozen=True)
class _Variant:
    """An in-place or `out=` operator writes the results of its functional variant."""

    op: OpOverload
    arguments: Arguments
    inner: Body

    def _write(self, target: Operand, result: Layout) -> Write:
        if not torch.can_cast(result.dtype, target.dtype):
            raise Objection
        if target.shape == result.shape:
            return Write(target.index, target)
        if not schemas.has_out(self.op):
            raise Objection
        # Elementwise and structured kernels lay out an `out=` tensor. The others just resize it.
        functional = schemas.functional_of(self.op)
        assert functional is not None
        structured = has_kernel(functional, "CompositeExplicitAutogradNonFunctional")
        picks_strides = structured or torch.Tag.pointwise in functional.tags
        like = result if picks_strides else Layout.contiguous(result.shape, target.dtype)
        resized = Layout(like.shape, like.strides, target.dtype)
        return Write(target.index, resized, resized)

    def __call__(self, values: Values) -> Results:
        returns, others, arrays = self.inner(values)
        results = list(leaves(returns))
        if None in results:
            raise NotLowerable(f"{self.op} has an undefined result")
        targets = leaves(schemas.written(self.op, self.arguments))
        writes = list(itertools.starmap(self._write, zip(targets, results, strict=True)))
        return Results(
            [], writes + others, list(map(fit, arrays, results)) + arrays[len(results) :]
        )

    def resized(self, resizer: forms.Resizer) -> "_Variant":
        arguments = forms.resized(resizer, self.arguments, has_sizes=True)
        return _Variant(self.op, arguments, resized_body(resizer, self.inner))


def _renumbered(arguments: Arguments) -> tuple[list[Any], list[int], list[int]]:
    """Arguments numbered from 0, with the operand and scalar indices that they had."""
    operands: list[int] = []
    scalars: list[int] = []

    def renumber(item: Argument) -> Any:
        if not isinstance(item, Operand | Number) or item.index is None:
            return item
        indices = operands if isinstance(item, Operand) else scalars
        indices.append(item.index)
        return dataclasses.replace(item, index=len(indices) - 1)

    return map_leaves(renumber, arguments), operands, scalars


def _foreach(op: OpOverload, arguments: Arguments) -> Body:
    element = schemas.element_of(op)
    assert element is not None
    lengths = {len(value) for value in arguments if isinstance(value, list)}
    if len(lengths) != 1 or 0 in lengths:
        raise Objection

    built: dict[str, Call] = {}
    parts = []
    for position in range(lengths.pop()):
        picked = [value[position] if isinstance(value, list) else value for value in arguments]
        given = dict(zip(schemas.element_names(op), picked, strict=True))
        own, operands, scalars = _renumbered(
            [given.get(a.name, a.default_value) for a in element._schema.arguments]
        )
        if (key := repr(own)) not in built:
            built[key] = build(element, own)
        parts.append((built[key], operands, scalars))

    def body(values: Values) -> Results:
        returns: list[Any] = []
        writes, arrays = [], []
        for call, operands, scalars in parts:
            results, failures = call.emit(
                [values.operands[operands[index]] for index in call.reads],
                [values.scalars[index] for index in scalars],
            )
            checks.forward_all(call.checks, failures)
            returns += call.returns
            writes += [write._replace(operand=operands[write.operand]) for write in call.writes]
            arrays += results
        return Results([returns] if returns else [], writes, arrays)

    return body


class _Either:
    """The hand-written lowering, or a decomposition for arguments that it declines."""

    def __init__(
        self, op: OpOverload, arguments: Arguments, layouts: list[Returned] | None
    ) -> None:
        self._first = handwritten.body(LOWERINGS[op], arguments, layouts)
        self._second: Body | None = None

    def __call__(self, values: Values) -> Results:
        lowering, arguments, layouts, _ = self._first
        try:
            return self._first(values)
        except NotLowerable:
            # A decomposition would bake in the present value of a number that may change.
            numbers = (item for item in leaves(arguments) if isinstance(item, Number))
            if any(number.index is not None and number.dtype is None for number in numbers):
                raise
            self._second = self._second or _decomposed(lowering.op, arguments, layouts)
            return self._second(values)

    def resized(self, resizer: forms.Resizer) -> Body:
        return resized_body(resizer, self._second or self._first)


def _body(op: OpOverload, arguments: Arguments) -> tuple[Body, list[Returned] | None]:
    if not is_own(op):
        if schemas.is_foreach(op) and schemas.element_of(op):
            return _foreach(op, arguments), None
        if functional := schemas.functional_of(op):
            inner, layouts = _body(functional, schemas.functional_arguments(op, arguments))
            return _Variant(op, arguments, inner), layouts
        if not decompositions.exists(op) or schemas.has_out(op):
            raise NotLowerable(f"{op} has no lowering")
    layouts = infer(op, arguments)
    _check_dtypes(layouts)
    return (_Either if op in LOWERINGS else _decomposed)(op, arguments, layouts), layouts


def build(op: OpOverload, arguments: Arguments) -> Call:
    """Raises `NotLowerable`, or `Objection` for arguments that eager is likely to refuse."""
    _check_dtypes(arguments)
    return call_of(op, arguments, *_body(op, arguments))


def call_of(
    op: OpOverload, arguments: Arguments, body: Body, layouts: list[Returned] | None
) -> Call:
    precision = handwritten.current_precision() if uses_precision(op) else None
    modes = torch.get_default_dtype(), precision, is_deterministic(op._schema.name)
    key = op, repr(arguments), repr(layouts), modes
    if known := _calls.get(key):
        return known
    # Nearly every schedule changes the learning rate, and to find that out would cost a compile.
    rates = [schemas.named(op, arguments).get("lr")]
    name = op._schema.name
    if not (call := precedents.follow(name, arguments, body)):
        precedents.learn(call := Call(name, arguments, body, rates))
    if op.namespace == "aten" or op.name() == COLLECTIVE:
        call.built_from = repr(key)
    return _calls.setdefault(key, call)


def lowered_by(op: OpOverload) -> OpOverload:
    """The operator whose lowering or decomposition does the work of `op`."""
    if not is_own(op) and schemas.is_foreach(op):
        op = schemas.element_of(op) or op
    return op if is_own(op) else schemas.functional_of(op) or op


def uses_precision(op: OpOverload) -> bool:
    lowering = LOWERINGS.get(lowered_by(op))
    return lowering is None or "precision" in lowering.keywords
