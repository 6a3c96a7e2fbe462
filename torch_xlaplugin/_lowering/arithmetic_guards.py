"""Keeps XLA from rewriting arithmetic in ways that eager's results would show.

Its simplifier treats floats as real numbers: it folds `log(exp(x))` and `sqrt(x * x)`, merges
constants and divisors, and multiplies by reciprocals. LLVM fuses a product into the sum that reads
it, for one reader and not for another. No option turns either off alone. But each rewrite matches a
pattern of neighbouring instructions, so it is enough to put something between them.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.stages import Lowered, Wrapped

# Narrower floats are computed in float32, and the conversions already stand between operators.
_GUARDED = np.dtype(np.float32), np.dtype(np.float64)


@jax.jit
def _settled(x: Array) -> Array:
    return lax.select(x == x, x, lax.full_like(x, np.nan))


def settled(x: Any) -> Any:
    """`x`, rounded and of unknown origin. Unlike a barrier, this fuses with its neighbours."""
    return _settled(x) if x.dtype in _GUARDED else x


def _corrected(estimate: Array, correction: Array) -> Array:
    """A GPU's quotients and roots are off by up to two bits, even where they could be exact."""
    return jnp.where(lax.is_finite(correction) & (correction != 0), estimate + correction, estimate)


def _divide(a: Array, b: Array, *, approximate: bool) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return lax.div(a, b)
    # Each now depends on the other, so XLA sees no constant or broadcast whose reciprocal to take.
    a, b = jnp.broadcast_arrays(a, b)
    a = lax.select(b == b, a, b)
    b = lax.select(a == a, b, a)
    quotient = a / b
    return _corrected(quotient, (a - quotient * b) / b) if approximate else quotient


def _root(x: Array, *, approximate: bool) -> Array:
    root = lax.sqrt(x)
    return _corrected(root, (x - root * root) / (root + root)) if approximate else root


def with_plain_rules(context: Any) -> Any:
    """For use within a rule that stands in for JAX's own."""
    plain = context.module_context.replace(
        lowering_parameters=mlir.LoweringParameters(), lowering_cache={}
    )
    return context.replace(module_context=plain)


def _rule(form: Any) -> Any:
    def lower(context: Any, *operands: Any, **_: Any) -> Any:
        is_cuda = tuple(context.module_context.platforms) == ("cuda",)
        approximate = is_cuda and context.avals_out[0].dtype == np.float32
        rule = mlir.lower_fun(lambda *x: form(*x, approximate=approximate), multiple_results=False)
        return rule(with_plain_rules(context), *operands)

    return lower


RULES: tuple[Any, ...] = ((lax.div_p, _rule(_divide)), (lax.sqrt_p, _rule(_root)))


def lower(
    jitted: Wrapped, arguments: Iterable[jax.ShapeDtypeStruct], more_rules: Iterable[Any] = ()
) -> Lowered:
    """`jitted.lower`, with exact division."""
    parameters = mlir.LoweringParameters(override_lowering_rules=(*RULES, *more_rules))
    return jitted.trace(*arguments).lower(_private_parameters=parameters)
