"""Translates a program's dynamic sizes from torch's symbols to JAX's and to the saved format."""

import functools
import math
import operator
from fractions import Fraction
from typing import Any

import jax
import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import bound_sympy

from torch_xlaplugin._export.arguments import placeholder_values
from torch_xlaplugin_loader._program import Dimension, Range, Size

_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": pow,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": lambda *items: functools.reduce(jax.core.max_dim, items),
    "Min": lambda *items: functools.reduce(jax.core.min_dim, items),
}
_ON_ARRAYS = _FUNCTIONS | {
    "Max": lambda *items: functools.reduce(np.maximum, items),
    "Min": lambda *items: functools.reduce(np.minimum, items),
    "And": lambda *items: functools.reduce(operator.and_, items),
    "Or": lambda *items: functools.reduce(operator.or_, items),
    **{"Equality": operator.eq, "LessThan": operator.le, "StrictLessThan": operator.lt},
    **{"Unequality": operator.ne, "GreaterThan": operator.ge, "StrictGreaterThan": operator.gt},
}
_MAX_TRIED_SIZES = 1 << 24


def _evaluate(expression: Any, symbols: dict[Any, Any], functions: dict[str, Any]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    name = type(expression).__name__
    if function := functions.get(name):
        return function(*(_evaluate(part, symbols, functions) for part in expression.args))
    # A size times a scale factor, in integers. That is exact only for a factor such as 0.5 or 1.25:
    # with 1.1, torch rounds the float product before truncating it.
    if name in ("TruncToInt", "FloorToInt"):
        factor, size = expression.args[0].as_coeff_Mul()
        times, over = Fraction(float(factor)).as_integer_ratio()
        if type(size).__name__ == "ToFloat" and over <= 1024:
            return _evaluate(size.args[0], symbols, functions) * times // over
    raise NotImplementedError(f"its size {expression} does not follow from the inputs' shapes")


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def is_dynamic(value: Any) -> bool:
    """Whether a traced number, or the shape of a traced tensor, is symbolic."""
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes)


def _is_always_true(condition: Any, ranges: dict[Any, Any]) -> bool:
    """Whether all sizes in `ranges` satisfy a guard, such as a strided layer's `size // 2 != 1`."""
    # sympy's Min and Max see that 4 * n is less than 8 * n, and those of torch 2.11 do not.
    simplified = condition.replace(
        lambda part: type(part).__name__ in ("Min", "Max"),
        lambda part: getattr(sympy, type(part).__name__)(*part.args),
    )
    if sympy.true in (simplified, bound_sympy(condition, ranges).lower):
        return True
    spans = {symbol: ranges[symbol] for symbol in condition.free_symbols}
    count = math.prod(float(span.upper) - float(span.lower) + 1 for span in spans.values())
    if count > _MAX_TRIED_SIZES:
        return False
    grid = np.ix_(*(np.arange(int(span.lower), int(span.upper) + 1) for span in spans.values()))
    try:
        return bool(np.all(_evaluate(condition, dict(zip(spans, grid, strict=True)), _ON_ARRAYS)))
    except NotImplementedError:
        return False


def refuse_conditions(exported: ExportedProgram) -> None:
    """`Dim.AUTO` and `Dim.DYNAMIC` let a trace hold for only some sizes within their ranges."""
    values = placeholder_values(exported).values()
    size: Any = next(n for x in values if torch.is_tensor(x) for n in x.shape if is_dynamic(n))
    guards = size.node.shape_env.get_nontrivial_guards()
    ranges = size.node.shape_env.var_to_range
    if conditions := [guard for guard in guards if not _is_always_true(guard, ranges)]:
        raise NotImplementedError(
            f"The program holds only where {' and '.join(map(str, conditions))}, and a saved one "
            "keeps just a range for each size. Give those with torch.export.Dim(name, min=, max=), "
            "and a size that has to be a multiple as, say, 8 * Dim(name)."
        )


class Sizes:
    """The inputs' dynamic sizes. They are renamed s0, s1 and so on, since torch's names vary."""

    def __init__(self, exported: ExportedProgram, inputs: list[torch.Tensor]) -> None:
        used = (symbol for x in inputs for n in x.shape for symbol in _expression(n).free_symbols)
        self._names = {symbol: f"s{i}" for i, symbol in enumerate(dict.fromkeys(used))}
        self.ranges: dict[str, Range] = {}
        for symbol, name in self._names.items():
            known = exported.range_constraints.get(symbol)
            low, high = (known.lower, known.upper) if known else (1, None)
            # torch traces with sizes of at least 2, and lets the program run with smaller ones.
            high = int(high) if isinstance(high, sympy.Integer) else None
            self.ranges[name] = Range(int(low) if low > 2 else 1, high)
        bounds = [f"{name} >= {low}" for name, (low, _) in self.ranges.items() if low > 1]
        bounds += [f"{name} <= {high}" for name, (_, high) in self.ranges.items() if high]
        dims = jax.export.symbolic_shape(", ".join(self.ranges), constraints=bounds)
        self._dims = dict(zip(self._names, dims, strict=True))

    def for_jax(self, size: Any) -> Any:
        return _evaluate(_expression(size), self._dims, _FUNCTIONS)

    def of_input(self, size: Any) -> Size:
        if not (symbols := (expression := _expression(size)).free_symbols):
            return int(expression)
        symbol = next(iter(symbols))
        times, plus = expression.coeff(symbol, 1), expression.coeff(symbol, 0)
        if not (times.is_Integer and plus.is_Integer and expression == times * symbol + plus):
            raise NotImplementedError(f"An input has the size {expression}, and not a * size + b.")
        return Dimension(self._names[symbol], int(times), int(plus))
