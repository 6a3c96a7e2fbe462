"""Keeps XLA from rewriting arithmetic in ways that eager's results would show.

Its simplifier treats floats as real numbers: it folds `log(exp(x))` and `sqrt(x * x)`, merges
constants and divisors, and multiplies by reciprocals. LLVM contracts a multiply and an add into
an FMA, for one reader and not for another. No option turns either off alone. But each rewrite
matches neighbouring instructions, so it is enough to put something between them.
`passes/rounding_guards.py` does that between operators. Here a platform can replace the primitives.

It also marks where a platform may have to be kept from treating denormal numbers as zero.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jax.stages import Lowered, Wrapped

from torch_xlaplugin._lowering.ir.rounding import rounded
from torch_xlaplugin._lowering.selection import Replaceable, replaceable
from torch_xlaplugin_loader import _arithmetic

quotient = replaceable(_arithmetic.quotient)

root = replaceable(lax.sqrt)
exp = replaceable(lax.exp)
log = replaceable(lax.log)
rsqrt = replaceable(lax.rsqrt)
# Overriding it keeps JAX's own lowering, whose division needs no guard.
logistic = replaceable(lax.logistic)
expm1, sinh, cosh, erfc = map(replaceable, (lax.expm1, lax.sinh, lax.cosh, lax.erfc))


@replaceable
def over_root(a: Array, square: Array, factor: Array, term: Array) -> Array:
    """Adam's quotient. Its last bits differ between torch's own kernels, so a GPU's may too."""
    return a / (lax.sqrt(square) * factor + term)


@replaceable
def keep_denormals() -> Array:
    """Called first in a program. It returns false, which an output must use to keep the call."""
    return jnp.zeros((), bool)


@replaceable
def opaque(x: Array) -> Array:
    """Returns `x`. A platform's replacement keeps XLA from folding it as a constant."""
    return x


def with_rules(context: Any, rules: Iterable[Any] = ()) -> Any:
    """A copy of `context` that overrides only `rules`, so an override can call JAX's own rule."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules) or None)
    plain = context.module_context.replace(lowering_parameters=parameters, lowering_cache={})
    return context.replace(module_context=plain)


def _rule(function: Replaceable) -> Any:
    def lower(context: Any, *operands: Any, **_: Any) -> Any:
        rule = mlir.lower_fun(function.choose(context), multiple_results=False)
        return rule(with_rules(context), *operands)

    return lower


_OVERRIDES = {
    lax.div_p: quotient,
    lax.sqrt_p: root,
    lax.exp_p: exp,
    lax.log_p: log,
    lax.rsqrt_p: rsqrt,
    lax.logistic_p: logistic,
    lax.expm1_p: expm1,
    lax.sinh_p: sinh,
    lax.cosh_p: cosh,
    lax.erfc_p: erfc,
}
RULES: tuple[Any, ...] = tuple((p, _rule(function)) for p, function in _OVERRIDES.items())


def _rounding(primitive: Any, inner: Any) -> Any:
    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        rule = mlir.lower_fun(lambda *x: rounded(primitive.bind(*x, **params)), False)
        return rule(with_rules(context, [(primitive, inner)] if inner else ()), *operands)

    return lower


def with_each_result_rounded(context: Any) -> Any:
    """A context that rounds after every arithmetic primitive, for the JAX functions of users."""
    rules = dict(context.module_context.lowering_parameters.override_lowering_rules or ())
    ops = *_OVERRIDES, lax.add_p, lax.sub_p, lax.mul_p, lax.pow_p, lax.integer_pow_p, lax.square_p
    return with_rules(context, (rules | {p: _rounding(p, rules.get(p)) for p in ops}).items())


def lower(
    jitted: Wrapped, arguments: Iterable[jax.ShapeDtypeStruct], more_rules: Iterable[Any] = ()
) -> Lowered:
    """`jitted.lower`, with the platform's replacements for the primitives above."""
    parameters = mlir.LoweringParameters(override_lowering_rules=(*RULES, *more_rules))
    return jitted.trace(*arguments).lower(_private_parameters=parameters)
