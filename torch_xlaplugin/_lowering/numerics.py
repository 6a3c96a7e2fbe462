"""Keeps XLA from rewriting arithmetic in ways that eager's results would show.

Its simplifier treats floats as real numbers: it folds `log(exp(x))` and `sqrt(x * x)`, merges
constants and divisors, and multiplies by reciprocals. LLVM fuses a product into the sum that reads
it, for one reader and not for another. No option turns either off alone. But each rewrite matches a
pattern of neighbouring instructions, so it is enough to put something between them.
`passes/rounding_guards.py` does that between operators, and this file within a division.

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


@replaceable
def root(x: Array) -> Array:
    return lax.sqrt(x)


@replaceable
def keep_denormals() -> Array:
    """Comes first in a program. It gives false, which has to be part of an output."""
    return jnp.zeros((), bool)


@replaceable
def opaque(x: Array) -> Array:
    return x


@replaceable
def exp(x: Array) -> Array:
    return lax.exp(x)


@replaceable
def log(x: Array) -> Array:
    return lax.log(x)


@replaceable
def rsqrt(x: Array) -> Array:
    return lax.rsqrt(x)


def with_rules(context: Any, rules: Iterable[Any] = ()) -> Any:
    """With JAX's own rules but for these. A rule that stands in for one of JAX's needs that."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules) or None)
    plain = context.module_context.replace(lowering_parameters=parameters, lowering_cache={})
    return context.replace(module_context=plain)


def _rule(piece: Replaceable) -> Any:
    def lower(context: Any, *operands: Any, **_: Any) -> Any:
        rule = mlir.lower_fun(piece.choose(context), multiple_results=False)
        return rule(with_rules(context), *operands)

    return lower


_PIECES = {
    lax.div_p: quotient,
    lax.sqrt_p: root,
    lax.exp_p: exp,
    lax.log_p: log,
    lax.rsqrt_p: rsqrt,
}
RULES: tuple[Any, ...] = tuple((primitive, _rule(piece)) for primitive, piece in _PIECES.items())


def _rounding(primitive: Any, inner: Any) -> Any:
    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        rule = mlir.lower_fun(lambda *x: rounded(primitive.bind(*x, **params)), False)
        return rule(with_rules(context, [(primitive, inner)] if inner else ()), *operands)

    return lower


def with_each_result_rounded(context: Any) -> Any:
    """For JAX code that is not ours, in which each primitive counts as an operator."""
    rules = dict(context.module_context.lowering_parameters.override_lowering_rules or ())
    ops = *_PIECES, lax.add_p, lax.sub_p, lax.mul_p, lax.pow_p, lax.integer_pow_p, lax.square_p
    return with_rules(context, (rules | {p: _rounding(p, rules.get(p)) for p in ops}).items())


def lower(
    jitted: Wrapped, arguments: Iterable[jax.ShapeDtypeStruct], more_rules: Iterable[Any] = ()
) -> Lowered:
    """`jitted.lower`, with exact division."""
    parameters = mlir.LoweringParameters(override_lowering_rules=(*RULES, *more_rules))
    return jitted.trace(*arguments).lower(_private_parameters=parameters)
