"""Running extremes and running log-sum-exp."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ops._common import axis_of


def _register_extreme(op: Any, reaches: Callable[[Array, Array], Array]) -> None:
    def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
        wins = (later[0] != later[0]) | reaches(later[0], earlier[0])
        return [jnp.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    @lowers(op)
    def running_extreme(x: Array, dim: int) -> list[Array]:
        x, axis = jnp.atleast_1d(x), axis_of(x, dim)
        places = lax.broadcasted_iota(jnp.int64, x.shape, axis)
        return lax.associative_scan(combine, [x, places], axis=axis)


_register_extreme(aten.cummax, operator.ge)
_register_extreme(aten.cummin, operator.le)


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote="widen")
def logcumsumexp(x: Array, dim: int) -> Array:
    return lax.associative_scan(_log_add, jnp.atleast_1d(x), axis=axis_of(x, dim))


def _log_add(a: Array, b: Array) -> Array:
    if not jnp.iscomplexobj(a):
        return jnp.logaddexp(a, b)
    # Eager does not wrap the phase: it stays near that of the larger term.
    high, low = jnp.where(a.real < b.real, b, a), jnp.where(a.real < b.real, a, b)
    return jnp.where(low.real == -jnp.inf, high, high + jnp.log1p(jnp.exp(low - high)))
