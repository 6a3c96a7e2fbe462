"""Sizes that differ between the runs of one graph, as JAX's tracing sees them.

A `Size` has its value in each of a few real runs, the *samples*. Those answer every question that a
lowering asks about it, and each answer leaves a guard. A new run may use what was traced only if it
passes all the guards, so a coincidence in the samples can cost a compile but never a wrong value.

As in JAX's own shape polymorphism, sizes that are not known to be equal count as unequal, with no
guard: a lowering may test equality only to take a shortcut.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax._src import core, dtypes
from jax._src.export import shape_poly
from jax._src.numpy import einsum
from jax.extend.core import Primitive

Operation = Callable[[Any, Any], Any]

# Gives a size as a number in the program. `dynamic/interpreter.py` replaces it.
size_value = Primitive("size_value")
size_value.def_abstract_eval(lambda get: core.ShapedArray((), np.int64, weak_type=True))

_VARIES = TypeError("A lowering needs the value of a size that varies.")


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Encloses all tracing with sizes.

    JAX catches the error of `__index__` into a reference cycle. That would keep the script's frames
    and their tensors alive until the next collection, and so make them outputs of its next graph.
    """
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _VARIES.__traceback__ = _VARIES.__context__ = None


class Scope:
    """The sizes of one graph, and their guards. The last sample is the run at hand."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self._results: dict[tuple[Operation, int, int], Size] = {}
        self._guards: dict[tuple[Operation, int, int], None] = {}
        self._constants: dict[int, int] = {}
        self._initial: list[int] = []  # The registers of an evaluation: constants have their value.
        self._steps: list[tuple[int, Operation, int, int]] = []

    def _register(self, value: "Size | int") -> int:
        if isinstance(value, Size):
            assert value.scope is self
            return value.register
        if value not in self._constants:
            self._constants[value] = len(self._initial)
            self._initial.append(value)
        return self._constants[value]

    def variable(self, values: Sequence[int], source: Any = None) -> "Size":
        self._initial.append(0)
        return Size(self, tuple(values), len(self._initial) - 1, source)

    def values_of(self, value: "Size | int") -> tuple[int, ...]:
        return value.values if isinstance(value, Size) else (value,) * self.samples

    def apply(self, operation: Operation, a: "Size | int", b: "Size | int") -> "Size":
        key = operation, self._register(a), self._register(b)
        if key not in self._results:
            values = list(map(operation, self.values_of(a), self.values_of(b)))
            size = self._results[key] = self.variable(values, (operation, a, b))
            self._steps.append((size.register, *key))
        return self._results[key]

    def guard(self, relation: Operation, a: "Size | int", b: "Size | int") -> None:
        self._guards[relation, self._register(a), self._register(b)] = None

    def evaluate(self, variables: dict[int, int]) -> list[int] | None:
        """Every register in another run, from its variables' registers. None if a guard fails."""
        registers = self._initial.copy()
        for register, value in variables.items():
            registers[register] = value
        try:
            for register, operation, a, b in self._steps:
                registers[register] = operation(registers[a], registers[b])
        except ZeroDivisionError:
            return None
        holds = all(relation(registers[a], registers[b]) for relation, a, b in self._guards)
        return registers if holds else None


def _integer(value: Any) -> "Size | int | None":
    if isinstance(value, Size):
        return value
    return int(value) if isinstance(value, int | np.integer) else None


def _arithmetic(operation: Operation, swaps: bool = False) -> Operation:
    def method(self: "Size", other: Any) -> Any:
        if (number := _integer(other)) is None or operation is operator.truediv:
            pair = self.dimension_as_value(), other
            return operation(*(pair[::-1] if swaps else pair))
        if type(number) is int:
            if number == 0 and operation in (operator.mul, operator.floordiv, operator.mod):
                return 0
            is_neutral = number == (operation in (operator.mul, operator.floordiv))
            if is_neutral and operation in (operator.add, operator.mul):
                return self
            if is_neutral and not swaps and operation in (operator.sub, operator.floordiv):
                return self
        return self.scope.apply(operation, *((number, self) if swaps else (self, number)))

    return method


def _comparison(relation: Operation, opposite: Operation) -> Operation:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, Array | np.ndarray):
            return relation(self.dimension_as_value(), other)
        other = other if isinstance(other, Size | float) else int(other)
        answer = relation(self.value, self.scope.values_of(other)[-1])
        self.scope.guard(relation if answer else opposite, self, other)
        return answer

    return method


class Size(shape_poly._DimExpr):
    """JAX takes it for one of its own symbolic dimensions, of which it inherits only the type."""

    __array_ufunc__ = None
    scope: Any = None

    def __init__(self, scope: Scope, values: tuple[int, ...], register: int, source: Any) -> None:
        self.scope, self.values, self.register = scope, values, register
        self.source = source  # An operation and its operands, or None for a variable.
        self.value = values[-1]
        self.varies = len(set(values)) > 1

    def __repr__(self) -> str:
        return f"size{self.register}"

    __str__ = __repr__

    def __hash__(self) -> int:
        # Never that of an int, or JAX's caches could hand a `Size` to a trace with fixed shapes.
        return hash((id(self.scope), self.values))

    def __eq__(self, other: Any) -> Any:
        if other is self:
            return True
        if isinstance(other, Array | np.ndarray):
            return self.dimension_as_value() == other
        number = _integer(other)
        if number is None or getattr(number, "scope", self.scope) is not self.scope:
            return False
        if is_equal := self.values == self.scope.values_of(number):
            self.scope.guard(operator.eq, self, number)
        return is_equal

    def __ne__(self, other: Any) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if self.varies:
            raise _VARIES.with_traceback(None)
        self.scope.guard(operator.eq, self, self.value)
        return self.value

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __lt__, __ge__ = _comparison(operator.lt, operator.ge), _comparison(operator.ge, operator.lt)
    __gt__, __le__ = _comparison(operator.gt, operator.le), _comparison(operator.le, operator.gt)

    def __neg__(self) -> Any:
        return 0 - self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, power: Any, modulo: Any = None) -> Any:
        return self.dimension_as_value() ** power

    def __rpow__(self, base: Any, modulo: Any = None) -> Any:
        return base ** self.dimension_as_value()

    def max(self, other: Any) -> "Size":
        return self.scope.apply(max, self, _integer(other))

    def min(self, other: Any) -> "Size":
        return self.scope.apply(min, self, _integer(other))

    rmax, rmin = max, min

    def dimension_as_value(self) -> Array:
        # JAX's caches compare parameters, which would leave a guard on two that only coincide.
        return size_value.bind(get=lambda: self)

    __jax_array__ = dimension_as_value

    def __deepcopy__(self, memo: Any) -> "Size":
        return self


core.pytype_aval_mappings[Size] = lambda _: core.ShapedArray((), np.int64, weak_type=True)
dtypes.register_weak_scalar_type(Size)
dtypes.python_scalar_types.add(Size)
dtypes.python_scalar_types_to_dtypes[Size] = np.dtype(np.int64)
dtypes.register_canonicalize_value_handler(Size, None)
einsum._poly_einsum_handlers[Size] = shape_poly._einsum_contract_path  # type: ignore[index]


def varies(size: Any) -> bool:
    return isinstance(size, Size) and size.varies


def settled(size: Any) -> Any:
    """An int, if the size has been the same in all the samples."""
    return size if varies(size) else operator.index(size)


def from_bits(bits: Any, dtype: np.dtype, is_operand: bool) -> Any:
    """A node's scalar, from the bits of it. The offset of a view stays a `Size`."""
    if not isinstance(bits, Size):
        return np.int64(bits).view(dtype)
    return jax.lax.bitcast_convert_type(bits.dimension_as_value(), dtype) if is_operand else bits


def are_dynamic(*arrays: jax.ShapeDtypeStruct | Array) -> bool:
    return any(isinstance(size, Size) for x in arrays for size in getattr(x, "shape", ()))
