"""Evaluates a jaxpr with dynamic sizes on padded arrays, by one rule for each primitive."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from torch_xlaplugin._lowering.dynamic.padded import NoRuleError, Padded, Padder, plain
from torch_xlaplugin._lowering.ir.sizes import Size, are_dynamic, settled, size_value

# Takes a `Padder`, the equation and the operands. Gives a result, or a list of them.
Rule = Callable[..., Padded | Sequence[Padded]]
F = TypeVar("F", bound=Rule)

RULES: dict[str, Rule] = {}

# They may hold sizes although their operands and results have none.
_NESTED = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call"


def rule(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def bound(eqn: JaxprEqn, *arrays: Any, **changes: Any) -> Any:
    """The equation's primitive on other operands, with some parameters changed."""
    return eqn.primitive.bind(*arrays, **eqn.params | changes)


def shape_of(eqn: JaxprEqn) -> list[Any]:
    """The true shape of the first result."""
    return list(map(settled, eqn.outvars[0].aval.shape))  # type: ignore[attr-defined]


def _has_sizes(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive is size_value or are_dynamic(*avals):
        return True
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    is_size = (isinstance(leaf, Size) for leaf in jax.tree.leaves(list(eqn.params.values())))
    return any(is_size) or any(map(_has_sizes, inner))


def _apply(padder: Padder, eqn: JaxprEqn, operands: list[Padded]) -> Sequence[Padded]:
    name = eqn.primitive.name
    if name in _NESTED:
        return evaluate(padder, eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)
    if not _has_sizes(eqn):
        results = bound(eqn, *(x.array for x in operands))
        return list(map(plain, results if eqn.primitive.multiple_results else [results]))
    if name not in RULES:
        raise NoRuleError(f"{name} has no rule for dynamic sizes.")
    results = RULES[name](padder, eqn, *operands)
    return [results] if isinstance(results, Padded) else results


def evaluate(padder: Padder, closed: ClosedJaxpr, operands: Sequence[Padded]) -> list[Padded]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    values |= zip(jaxpr.constvars, map(plain, closed.consts), strict=True)

    def read(var: Any) -> Padded:
        if not isinstance(var, Literal):
            return values[var]
        if isinstance(var.val, Size):
            return plain(padder.value(var.val, var.aval.dtype))  # type: ignore[attr-defined]
        return plain(np.asarray(var.val, var.aval.dtype))  # type: ignore[attr-defined]

    for eqn in jaxpr.eqns:
        results = _apply(padder, eqn, list(map(read, eqn.invars)))
        for var, result in zip(eqn.outvars, results, strict=True):
            # This comparison also guards all that the rule has assumed of the result's size.
            if result.shape != var.aval.shape:
                raise NoRuleError(f"The rule for {eqn.primitive.name} gave a wrong shape.")
            values[var] = result
    return list(map(read, jaxpr.outvars))
