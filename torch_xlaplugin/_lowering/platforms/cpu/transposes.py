"""Moves transposes past the work that follows them, until they cancel or something needs them.

XLA:CPU keeps every array in row-major order. Between two transposes it therefore computes with
strided reads, as it would for a batch norm between two convolutions whose channels are innermost.
Here a transpose only notes that its result's axes are in another order. Elementwise primitives,
reductions, slices and the like then work on the array as it is, and pass that order on.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.ir.primitives import ELEMENTWISE, REDUCTIONS
from torch_xlaplugin._lowering.ops._common import summed
from torch_xlaplugin._lowering.passes.pipeline import whole_program

Order = tuple[int, ...]


class Value(NamedTuple):
    array: Any
    order: Order  # For each axis of `array`, the axis of the value that it is.
    is_free: bool = False  # Whether it is computed from broadcasts, so that any order is as good.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(jnp.shape(self.array)[self.order.index(i)] for i in range(len(self.order)))

    def in_order(self, order: Iterable[int] | None = None) -> Any:
        order = tuple(range(len(self.order)) if order is None else order)
        if order == self.order:
            return self.array
        return lax.transpose(self.array, [self.order.index(axis) for axis in order])

    @property
    def is_permuted(self) -> bool:
        sizes = jnp.shape(self.array)
        long = [axis for axis, size in zip(self.order, sizes, strict=True) if size != 1]
        return long != sorted(long)


def _plain(array: Any, is_free: bool = False) -> Value:
    return Value(array, tuple(range(jnp.ndim(array))), is_free or jnp.size(array) <= 1)


def _bound(eqn: JaxprEqn, arrays: Iterable[Any], **changes: Any) -> list[Array]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changes))
    return results if eqn.primitive.multiple_results else [results]


def _shape_of(eqn: JaxprEqn) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape  # type: ignore[attr-defined]


def _common_order(operands: Sequence[Value]) -> Order | None:
    """The order of the largest operands, unless one of them is in the usual order."""
    bound = [x for x in operands if not x.is_free]
    most = max((x.array.size for x in bound), default=0)
    largest = [x for x in bound if x.array.size == most]
    return largest[0].order if largest and all(x.is_permuted for x in largest) else None


# The parameters that have an entry for each axis.
_BY_AXIS = {
    **dict.fromkeys(ELEMENTWISE, ()),
    "concatenate": (),
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("padding_config",),
    "reduce_window_sum": (
        *("window_dimensions", "window_strides", "padding"),
        *("base_dilation", "window_dilation"),
    ),
}


def _axis_by_axis(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    if not (order := _common_order(operands)):
        return None
    given = (name for name in _BY_AXIS[eqn.primitive.name] if eqn.params[name] is not None)
    changes: dict[str, Any] = {name: tuple(eqn.params[name][i] for i in order) for name in given}
    if "dimension" in eqn.params:
        changes["dimension"] = order.index(eqn.params["dimension"])
    arrays = (x.in_order(order) if x.order else x.array for x in operands)
    return [Value(result, order) for result in _bound(eqn, arrays, **changes)]


def _transpose(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    (x,) = operands
    return [x._replace(order=tuple(map(eqn.params["permutation"].index, x.order)))]


def _reduce(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    x, gone = operands[0], eqn.params["axes"]
    if not x.is_permuted:
        return None
    axes, kept = tuple(sorted(map(x.order.index, gone))), [i for i in x.order if i not in gone]
    is_sum = eqn.primitive is lax.reduce_sum_p and jnp.issubdtype(x.array.dtype, jnp.floating)
    result = summed(x.array, axes=axes) if is_sum else _bound(eqn, [x.array], axes=axes)[0]
    return [Value(result, tuple(map(sorted(kept).index, kept)))]


def _runs(shape: Sequence[int], ends: set[int]) -> list[list[int]]:
    """The axes longer than 1, cut after each at which the product of their sizes is in `ends`."""
    runs: list[list[int]] = [[]]
    for axis, size in enumerate(shape):
        if size != 1:
            runs[-1].append(axis)
            runs += [[]] * (math.prod(shape[: axis + 1]) in ends)
    return runs[:-1]


def _reshape(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """It moves nothing if the axes that it merges are neighbours in the array, as for `view`."""
    x, shape = operands[0], _shape_of(eqn)
    if not (x.is_permuted and 0 < x.array.size == math.prod(shape)) or eqn.params.get("dimensions"):
        return None
    before = x.shape
    ends = {*itertools.accumulate(before, int.__mul__)} & {
        *itertools.accumulate(shape, int.__mul__)
    }
    stored = [axis for axis in x.order if before[axis] != 1]
    pairs = zip(_runs(before, ends), _runs(shape, ends), strict=True)
    runs = sorted(pairs, key=lambda pair: stored.index(pair[0][0]))
    if [axis for old, _ in runs for axis in old] != stored:
        return None
    order = *(i for i, size in enumerate(shape) if size == 1), *(i for _, new in runs for i in new)
    return [Value(lax.reshape(x.array, [shape[i] for i in order]), order, x.is_free)]


_RULES: dict[str, Callable[[JaxprEqn, Sequence[Value]], list[Value] | None]] = {
    **dict.fromkeys(_BY_AXIS, _axis_by_axis),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("reshape", "broadcast_in_dim"), _reshape),
    "transpose": _transpose,
}


class _Interpreter:
    """It serves one program, since the choice of platform lowerings may differ in the next."""

    def __init__(self) -> None:
        self._may_transpose = functools.cache(self._search)
        self._variant = functools.cache(self._jitted)

    def _search(self, jaxpr: Any) -> bool:
        inner = (each for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
        names = {eqn.primitive.name for eqn in jaxpr.eqns}
        return bool(names & {"transpose", "by_platform"}) or any(map(self._may_transpose, inner))

    def _jitted(self, closed: ClosedJaxpr, name: str, kinds: tuple[Any, ...]) -> Any:
        """Equal calls on operands in equal orders share one function."""
        found: list[Any] = []

        def run(*arrays: Array) -> list[Array]:
            operands = [Value(array, *kind) for array, kind in zip(arrays, kinds, strict=True)]
            results = self.evaluate(closed, operands)
            found[:] = (x[1:] for x in results)
            return [x.array for x in results]

        run.__name__ = name
        return jax.jit(run), found

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "by_platform":
            specs = [jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.array)) for x in operands]
            function, static = selection.call_of(eqn)
            chosen = function.choose_early(specs, **static)
            return self.evaluate(jax.make_jaxpr(chosen)(*specs), operands)
        if name == "custom_jvp_call":
            return self.evaluate(params["call_jaxpr"], operands)
        if name == "scan" and self._may_transpose(params["jaxpr"].jaxpr):
            body = jax.make_jaxpr(functools.partial(self.run, params["jaxpr"]))
            arrays = (x.in_order() for x in operands)
            return [*map(_plain, _bound(eqn, arrays, jaxpr=body(*params["jaxpr"].in_avals)))]
        is_permuted = any(x.is_permuted for x in operands)
        if name == "jit" and (is_permuted or self._may_transpose(params["jaxpr"].jaxpr)):
            kinds = tuple(x[1:] for x in operands)
            function, found = self._variant(params["jaxpr"], params["name"], kinds)
            arrays = function(*(x.array for x in operands))
            return [Value(array, *kind) for array, kind in zip(arrays, found, strict=True)]
        if name in _RULES and (results := _RULES[name](eqn, operands)):
            return results
        most = max((jnp.size(x.array) for x in operands if not x.is_free), default=0)
        may_spread = name == "broadcast_in_dim" or name in ELEMENTWISE
        is_free = not most or (may_spread and math.prod(_shape_of(eqn)) > most)
        return [_plain(y, is_free) for y in _bound(eqn, (x.in_order() for x in operands))]

    def evaluate(self, closed: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= zip(jaxpr.constvars, map(_plain, closed.consts), strict=True)

        def read(var: Any) -> Value:
            return _plain(var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            scope = str(eqn.source_info.name_stack)
            with jax.named_scope(scope) if scope else contextlib.nullcontext(), eqn.ctx.manager:
                values |= zip(eqn.outvars, self._apply(eqn, [*map(read, eqn.invars)]), strict=True)
        return [*map(read, jaxpr.outvars)]

    def run(self, closed: ClosedJaxpr, *arrays: Array) -> list[Array]:
        return [x.in_order() for x in self.evaluate(closed, [*map(_plain, arrays)])]


@selection.replaces(whole_program, "cpu", "sunk_transposes")
def _sunk(*arrays: Array, step: Callable[..., Sequence[Array]]) -> list[Array]:
    return _Interpreter().run(jax.make_jaxpr(step)(*arrays), *arrays)
