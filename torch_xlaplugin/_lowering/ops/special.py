"""The gamma and error function families, and orthogonal polynomials."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, elementwise


@elementwise(aten.lgamma)
def lgamma(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, -lax.log(jnp.abs(x)), lax.lgamma(x))


@elementwise(aten.erfc)
def erfc(x: Array) -> Array:
    """XLA's erfc gives 0 where the result is denormal. There an asymptotic series suffices."""
    y, s = lax.erfc(x), 0.5 / (x * x)
    series = 1 - s * (1 - 3 * s * (1 - 5 * s * (1 - 7 * s)))
    return jnp.where(y == 0, lax.exp(-x * x) * series / (x * math.sqrt(math.pi)), y)


@elementwise(aten.digamma)
def digamma(x: Array) -> Array:
    # XLA has NaN at the pole, where eager has the limit from the side of the zero's sign.
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


@elementwise(aten.special_zeta)
def zeta(s: Scalar, q: Scalar) -> Array:
    s, q = jnp.broadcast_arrays(s, q)
    # XLA sums a fixed number of terms, too few to get past a negative start. The terms below zero
    # are those of a second series, less its tail.
    fraction = q - jnp.floor(q)
    starts = jnp.stack([jnp.where(q < 0, fraction, q), 1 - fraction, 1 - q])
    above, mirrored, tail = lax.zeta(jnp.broadcast_to(s, starts.shape), starts)
    below = jnp.where(s % 2 == 0, mirrored - tail, tail - mirrored)
    value = jnp.where(q < 0, jnp.where(s == jnp.floor(s), above + below, jnp.nan), above)
    pole = (s == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.where(s < 1, jnp.nan, jnp.where(pole, jnp.inf, value))


def _trigamma(x: Array) -> Array:
    mirrored = x < 0.5
    value = lax.zeta(jnp.full_like(x, 2), jnp.where(mirrored, 1 - x, x))
    return jnp.where(mirrored, jnp.square(math.pi / jnp.sin(math.pi * x)) - value, value)


@elementwise(aten.polygamma)
def polygamma(n: int, x: Array) -> Array:
    if n < 2:
        return _trigamma(x) if n else digamma(x)
    return (1 if n % 2 else -1) * math.gamma(n + 1) * zeta(jnp.full_like(x, n + 1), x)


def _incomplete_gamma(function: Callable[..., Array], a: Array, x: Array, at_zero: int) -> Array:
    value = function(*jnp.broadcast_arrays(a, x))
    value = jnp.where((x == 0) | (a == jnp.inf), at_zero, value)
    value = jnp.where((a == 0) | (x == jnp.inf), 1 - at_zero, value)
    undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | ((a == jnp.inf) & (x == jnp.inf))
    return jnp.where(undefined, jnp.nan, value)


@elementwise(aten.igamma)
def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(lax.igamma, a, x, 0)


@elementwise(aten.igammac)
def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(lax.igammac, a, x, 1)


@elementwise(aten.special_erfcx)
def erfcx(x: Array) -> Array:
    return special.erfcx(x)


@elementwise(aten.special_ndtri)
def ndtri(x: Array) -> Array:
    return jnp.where((x < 0) | (x > 1), jnp.nan, special.ndtri(x))


@elementwise(aten.special_log_ndtr)
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


Step = Callable[[Array, Array, Array, Array], Array]


def _recur(x: Array, n: Array, first: Array, step: Step) -> Array:
    """The polynomial of degree `n`, from that of degree 1 and `step(x, k, P[k], P[k - 1])`."""

    def unfinished(k: Array, current: Array) -> Array:
        return (k < n) & (current == current)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, current, previous = state
        following = step(x, k.astype(x.dtype), current, previous)
        return k + 1, jnp.where(unfinished(k, current), following, current), current

    start = jnp.int64(1), first, jnp.ones_like(x)
    value = lax.while_loop(lambda state: unfinished(*state[:2]).any(), advance, start)[1]
    return jnp.where(n > 0, value, n == 0)


def _with_degree(x: Array, n: Array) -> list[Array]:
    # Eager converts the degree to an integer, which makes one that is out of range negative.
    return jnp.broadcast_arrays(x, jnp.where(jnp.abs(n) < 2.0**63, n, -1).astype(jnp.int64))


def _register_chebyshev(kind: str, slope: int, offset: int, of_angle: Any, at_ends: Any) -> None:
    def chebyshev(x: Scalar, n: Scalar) -> Array:
        x, n = _with_degree(x, n)
        # In [-1, 1] no overflow would end the loop early, so high degrees use a closed form.
        closed, degree = (n > 8) & (jnp.abs(x) <= 1), n.astype(x.dtype)
        first = slope * x + offset
        value = _recur(x, jnp.where(closed, 0, n), first, lambda x, k, p, q: 2 * x * p - q)
        at_one, at_minus_one = at_ends(degree)
        ends = jnp.where(x > 0, at_one, jnp.where(n % 2, -at_minus_one, at_minus_one))
        inside = jnp.where(jnp.abs(x) == 1, ends, of_angle(degree, jnp.acos(x)))
        return jnp.where(closed, inside, value)

    def shifted(x: Scalar, n: Scalar) -> Array:
        return chebyshev(x + x - 1, n)

    elementwise(getattr(aten, f"special_chebyshev_polynomial_{kind}"))(chebyshev)
    elementwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{kind}"))(shifted)


# By kind: the slope and offset of degree 1, the closed form in acos(x), and |value| at 1 and -1.
_CHEBYSHEV = {
    "t": (1, 0, lambda n, a: jnp.cos(n * a), lambda n: (1, 1)),
    "u": (2, 0, lambda n, a: jnp.sin((n + 1) * a) / jnp.sin(a), lambda n: (n + 1, n + 1)),
    "v": (2, -1, lambda n, a: jnp.cos((n + 0.5) * a) / jnp.cos(a / 2), lambda n: (1, 2 * n + 1)),
    "w": (2, 1, lambda n, a: jnp.sin((n + 0.5) * a) / jnp.sin(a / 2), lambda n: (2 * n + 1, 1)),
}
for _kind, _definition in _CHEBYSHEV.items():
    _register_chebyshev(_kind, *_definition)


def _hermite(x: Array, n: Array, scale: int) -> Array:
    x, n = _with_degree(x, n)
    # Eager gives up beyond this degree.
    too_high = n > (512 if x.dtype == jnp.float64 else 128)
    first = jnp.where(too_high, jnp.nan, scale * x)
    return _recur(x, n, first, lambda x, k, p, q: scale * x * p - scale * k * q)


@elementwise(aten.special_hermite_polynomial_h)
def physicists_hermite(x: Scalar, n: Scalar) -> Array:
    return _hermite(x, n, 2)


@elementwise(aten.special_hermite_polynomial_he)
def probabilists_hermite(x: Scalar, n: Scalar) -> Array:
    return _hermite(x, n, 1)


@elementwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Scalar, n: Scalar) -> Array:
    x, n = _with_degree(x, n)
    n = jnp.where(x == 0, jnp.minimum(n, 0), n)
    return _recur(x, n, 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1))


@elementwise(aten.special_legendre_polynomial_p)
def legendre(x: Scalar, n: Scalar) -> Array:
    x, n = _with_degree(x, n)
    n = jnp.where((jnp.abs(x) == 1) & (n > 0), n % 2, n)
    return _recur(x, n, x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
