"""Keeps XLA from rewriting arithmetic in ways that eager's results would show.

Its simplifier treats floats as real numbers: it folds `log(exp(x))` and `sqrt(x * x)`, merges
constants and divisors, and multiplies by reciprocals. LLVM fuses a product into the sum that reads
it, for one reader and not for another. No option turns either off alone. But each rewrite matches a
pattern of neighbouring instructions, so it is enough to put something between them.
`rounding.settled` does that between operators, and this file within a division.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jax.stages import Lowered, Wrapped

from torch_xlaplugin._lowering import denormals
from torch_xlaplugin._lowering.selection import Replaceable, replaceable


def entangled(a: Array, b: Array) -> tuple[Array, Array]:
    """Each depends on the other, so XLA sees no constant or broadcast whose reciprocal to take."""
    a, b = jnp.broadcast_arrays(a, b)
    a = lax.select(b == b, a, b)
    return a, lax.select(a == a, b, a)


@replaceable
def quotient(a: Array, b: Array) -> Array:
    return lax.div(*entangled(a, b)) if jnp.issubdtype(a.dtype, jnp.floating) else lax.div(a, b)


@replaceable
def root(x: Array) -> Array:
    return lax.sqrt(x)


def with_plain_rules(context: Any) -> Any:
    """For use within a rule that stands in for JAX's own."""
    plain = context.module_context.replace(
        lowering_parameters=mlir.LoweringParameters(), lowering_cache={}
    )
    return context.replace(module_context=plain)


def _rule(piece: Replaceable) -> Any:
    def lower(context: Any, *operands: Any, **_: Any) -> Any:
        rule = mlir.lower_fun(piece.choose(context), multiple_results=False)
        return rule(with_plain_rules(context), *operands)

    return lower


_PIECES = {
    lax.div_p: quotient,
    lax.sqrt_p: root,
    lax.exp_p: denormals.exp,
    lax.log_p: denormals.log,
    lax.rsqrt_p: denormals.rsqrt,
}
RULES: tuple[Any, ...] = tuple((primitive, _rule(piece)) for primitive, piece in _PIECES.items())


def lower(
    jitted: Wrapped, arguments: Iterable[jax.ShapeDtypeStruct], more_rules: Iterable[Any] = ()
) -> Lowered:
    """`jitted.lower`, with exact division."""
    parameters = mlir.LoweringParameters(override_lowering_rules=(*RULES, *more_rules))
    return jitted.trace(*arguments).lower(_private_parameters=parameters)
