"""Derives from a call's jaxpr how the bounds of its integer results follow from its operands'.

The rule is a few instructions, which csrc/trace/bounds.cpp runs at each call. It also says whether
a check can fail. Since it comes from the jaxpr, decompositions and compiled regions have one too.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

Op = enum.IntEnum(
    "Op",
    "OPERAND SCALAR CONSTANT UNION ADD MULTIPLY MINIMUM MAXIMUM QUOTIENT FIT WITHOUT IS_OUTSIDE "
    "HAS_ZERO",
    start=0,
)
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
# The wider unsigned types only carry random bits.
_INTEGERS = frozenset(map(np.dtype, ("int64", "int32", "int16", "int8", "uint16", "uint8")))


class Rule(NamedTuple):
    """See `BoundsRule` in csrc/trace/bounds.h."""

    instructions: list[tuple[int, int, int]]
    results: list[int]
    checks: list[tuple[int, bool, list[int]]]


def _with_a_rule(function: Callable[..., Array]) -> Callable[..., Array]:
    """Jits a helper for lowerings, under a name by which `_Builder.named` finds it in a jaxpr."""
    function.__name__ = f"bounds.{function.__name__}"
    return jax.jit(function)


@_with_a_rule
def is_outside(x: Array, least: Any, greatest: Any) -> Array:
    return ((x < least) | (x > greatest)).any()


@_with_a_rule
def has_zero(x: Array) -> Array:
    return (x == 0).any()


@_with_a_rule
def without(x: Array, ignored: Any) -> Array:
    """`x`, with 0 in place of each `ignored`."""
    return jnp.where(x == ignored, 0, x)


@_with_a_rule
def known_between(x: Array, one_end: Any, other_end: Any) -> Array:
    """`x`, whose every element the caller knows to lie between these two, or on one of them."""
    return x


@_with_a_rule
def known_below(x: Array, limit: Any) -> Array:
    """`x`, whose elements lie from 0 to just below `limit` wherever that is positive."""
    return x


# Each element of the result is one of these operands' elements.
_FIRST, _ALL = slice(1), slice(None)
_MOVES = {
    **dict.fromkeys(("reshape", "broadcast_in_dim", "squeeze", "transpose", "rev"), _FIRST),
    **dict.fromkeys(("slice", "dynamic_slice", "split", "unstack", "tile", "copy"), _FIRST),
    **dict.fromkeys(("reduce_max", "reduce_min", "cummax", "cummin"), _FIRST),
    **dict.fromkeys(("sharding_constraint", "gather"), _FIRST),
    **dict.fromkeys(("concatenate", "stack", "pad"), _ALL),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    **dict.fromkeys(("scatter", "scatter-min", "scatter-max"), slice(0, 3, 2)),
}
_KEEP_DOUBLES = "convert_element_type", "broadcast_in_dim", "reshape"
_BINARY = {"add": Op.ADD, "mul": Op.MULTIPLY, "div": Op.QUOTIENT}
_CHOICES = {"min": Op.MINIMUM, "max": Op.MAXIMUM}


def _is_integer(var: Any) -> bool:
    return getattr(var.aval, "dtype", None) in _INTEGERS


def _is_bool(var: Any) -> bool:
    return getattr(var.aval, "dtype", None) == np.bool_


def _is_double(var: Any) -> bool:
    """A Python float, such as the value of `F.pad`, has the bounds of the integer it would make."""
    return getattr(var.aval, "dtype", None) == np.float64


class _Builder:
    """Builds a rule. Its methods append instructions, and return the registers of the results."""

    def __init__(self) -> None:
        self.instructions: list[tuple[int, int, int]] = []
        # For each register, the operands whose elements it holds unchanged. None if it is computed.
        self.sources: list[frozenset[int] | None] = []
        self.unknown = self.constant(_LOWEST, _HIGHEST, None)
        self.boolean = self.constant(0, 1, None)

    def add(self, op: Op, a: int, b: int = 0, sources: frozenset[int] | None = None) -> int:
        self.instructions.append((op, a, b))
        self.sources.append(sources)
        return len(self.instructions) - 1

    def constant(self, low: Any, high: Any, sources: frozenset[int] | None = frozenset()) -> int:
        if not isinstance(low, int) or not isinstance(high, int):  # A dynamic size.
            return self.unknown
        return self.add(Op.CONSTANT, low, max(low, high), sources)

    def moved(self, op: Op, a: int, b: int) -> int:
        ours, theirs = self.sources[a], self.sources[b]
        return self.add(op, a, b, None if ours is None or theirs is None else ours | theirs)

    def union(self, registers: Sequence[int]) -> int:
        if self.unknown in registers:
            return self.unknown
        return functools.reduce(functools.partial(self.moved, Op.UNION), dict.fromkeys(registers))

    def scaled(self, register: int, low: Any, high: Any) -> int:
        return self.add(Op.MULTIPLY, register, self.constant(low, high))

    def fitted(self, register: int, var: Any) -> int:
        """Accounts for values that overflow the dtype of `var` and wrap around."""
        if register == self.unknown or var.aval.dtype == np.int64:
            return register
        limits = np.iinfo(var.aval.dtype)
        return self.moved(Op.FIT, register, self.constant(int(limits.min), int(limits.max)))

    def of_constant(self, var: Any, value: Any) -> int:
        is_number = _is_integer(var) or _is_bool(var) or _is_double(var)
        if not is_number or isinstance(value, jax.core.Tracer):
            return self.unknown
        array = np.asarray(value)
        if not array.size or not _LOWEST < float(array.min()) <= float(array.max()) < _HIGHEST:
            return self.unknown
        return self.constant(int(array.min()), int(array.max()))

    def named(self, name: str, x: int, *rest: int) -> int | None:
        match name, rest:
            case "bounds.is_outside", (least, greatest):
                return self.moved(Op.IS_OUTSIDE, x, self.union([least, greatest]))
            case "bounds.has_zero", ():
                return self.moved(Op.HAS_ZERO, x, x)
            case "bounds.without", (ignored,):
                return self.moved(Op.WITHOUT, x, ignored)
            case "bounds.known_between", (one_end, other_end):
                # A union would leave a gap between its ends, and a sum closes it.
                return self.add(Op.ADD, self.union([one_end, other_end]), self.constant(0, 0))
            case "bounds.known_below", (limit,):
                positive = self.add(Op.FIT, limit, self.constant(1, _HIGHEST))
                last = self.add(Op.ADD, positive, self.constant(-1, -1))
                return self.scaled(last, 0, 1)
            case "floor_divide", (divisor,):
                return self.add(Op.QUOTIENT, x, divisor)
        return None

    def arithmetic(self, eqn: Any, given: list[int]) -> int:
        name, params = eqn.primitive.name, eqn.params
        shape = eqn.invars[0].aval.shape if eqn.invars else params.get("shape")
        if name in _BINARY:
            return self.add(_BINARY[name], given[0], given[1])
        match name:
            case "convert_element_type":
                return given[0]
            case "iota":
                return self.constant(0, shape[params["dimension"]] - 1)
            case "argmax" | "argmin":
                return self.constant(0, shape[params["axes"][0]] - 1, None)
            case "neg":
                return self.scaled(given[0], -1, -1)
            case "sub":
                return self.add(Op.ADD, given[0], self.scaled(given[1], -1, -1))
            case "abs":
                larger = self.add(Op.MAXIMUM, given[0], self.scaled(given[0], -1, -1))
                return self.add(Op.MAXIMUM, larger, self.constant(0, 0))
            case "cumsum":
                return self.scaled(given[0], 1, shape[params["axis"]])
            case "reduce_sum":
                count = math.prod(shape[axis] for axis in params["axes"])
                return self.scaled(given[0], count, count)
        return self.unknown

    def equation(self, eqn: Any, given: list[int]) -> list[int]:
        name, params, first = eqn.primitive.name, eqn.params, eqn.outvars[0]
        if name in ("jit", "pjit"):
            found = self.named(params["name"], *given) if given and len(eqn.outvars) == 1 else None
            return self.jaxpr(params["jaxpr"], given) if found is None else [found]
        if name in ("sort", "optimization_barrier"):
            return given
        if name == "top_k":
            size = eqn.invars[0].aval.shape[params.get("axis", -1)]
            return [given[0], self.constant(0, size - 1, None)]
        if name in _MOVES and not (name == "gather" and "FILL" in str(params["mode"])):
            return [self.union(given[_MOVES[name]])] * len(eqn.outvars)
        if len(eqn.outvars) > 1 or not _is_integer(first):
            return [self.unknown] * len(eqn.outvars)
        if name in _CHOICES:
            return [self.add(_CHOICES[name], given[0], given[1])]
        return [self.fitted(self.arithmetic(eqn, given), first)]

    def jaxpr(self, closed: ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        registers = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            registers[var] = self.of_constant(var, value)

        def read(var: Any) -> int:
            if isinstance(var, Literal):
                return self.of_constant(var, var.val)
            found = registers.get(var, self.unknown)
            if _is_bool(var):
                return self.boolean if found == self.unknown else found
            return found if _is_integer(var) or _is_double(var) else self.unknown

        for eqn in jaxpr.eqns:
            if any(_is_integer(var) or _is_bool(var) for var in eqn.outvars):
                results = self.equation(eqn, list(map(read, eqn.invars)))
                registers |= zip(eqn.outvars, results, strict=True)
            elif eqn.primitive.name in _KEEP_DOUBLES and _is_double(eqn.invars[0]):
                registers[eqn.outvars[0]] = read(eqn.invars[0])
        return list(map(read, jaxpr.outvars))


def rule_of(closed: ClosedJaxpr, operands: int, results: int) -> Rule | None:
    """The jaxpr takes operands, scalars and a seed. It gives results, then one flag per check."""
    outvars = closed.jaxpr.outvars
    if len(outvars) == results and not any(map(_is_integer, outvars)):
        return None
    built = _Builder()
    inputs = [
        built.add(Op.OPERAND, index, 0, frozenset([index])) if _is_integer(var) else built.unknown
        for index, var in enumerate(closed.jaxpr.invars[:operands])
    ]
    inputs += [
        built.add(Op.SCALAR, index, int(_is_double(var)), frozenset())
        for index, var in enumerate(closed.jaxpr.invars[operands:-1])
    ]
    given = built.jaxpr(closed, [*inputs, built.unknown])

    kept = [r if _is_integer(var) else -1 for r, var in zip(given[:results], outvars, strict=False)]
    needed = {*kept, *given[results:]} - {-1}
    for register in reversed(range(len(built.instructions))):
        op, *arguments = built.instructions[register]
        needed |= {*arguments} if register in needed and op > Op.CONSTANT else set()
    numbers = {register: number for number, register in enumerate(sorted(needed))}
    return Rule(
        [
            (op, numbers[a], numbers[b]) if op > Op.CONSTANT else (op, a, b)
            for op, a, b in (built.instructions[register] for register in numbers)
        ],
        [numbers.get(register, -1) for register in kept] if set(kept) - {-1} else [],
        [
            (numbers[flag], built.sources[flag] is not None, sorted(built.sources[flag] or ()))
            for flag in given[results:]
        ],
    )
