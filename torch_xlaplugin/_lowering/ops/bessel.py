"""Bessel and Airy functions.

Where XLA has none, the function is split into elementary singular factors and a smooth part,
which is interpolated from SciPy's values when the operator is lowered.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from torch_xlaplugin._lowering.frontend.registry import aten, elementwise


def _smooth(function: Callable[[Any], Any], low: float, high: float, x: Array) -> Array:
    """`function` on [low, high], as a Chebyshev series as long as the dtype of `x` needs."""
    series = np.polynomial.Chebyshev.interpolate(function, 48, (low, high))
    negligible = max(float(jnp.finfo(x.dtype).eps) / 16, 1e-15) * np.abs(series.coef).max()
    first, *rest = series.trim(negligible).coef.tolist()
    t = (2 * x - (low + high)) / (high - low)
    current = previous = jnp.zeros_like(x)
    for coefficient in reversed(rest):
        current, previous = 2 * t * current - previous + coefficient, current
    return t * current - previous + first


def _wave(order: float, x: Array, rotation: complex = 1) -> Array:
    """The real part of `rotation * (J + iY)`, for x >= 4."""

    def envelope(inverse: np.ndarray) -> np.ndarray:
        return rotation * special.hankel1e(order, 1 / inverse) / np.sqrt(inverse)

    real = _smooth(lambda u: envelope(u).real, 0, 1 / 4, 1 / x)
    imaginary = _smooth(lambda u: envelope(u).imag, 0, 1 / 4, 1 / x)
    return (real * jnp.cos(x) - imaginary * jnp.sin(x)) * lax.rsqrt(x)


def _first_kind(order: int, x: Array) -> Array:
    near = _smooth(lambda s: special.jv(order, s**0.5) / s ** (order / 2), 0, 16, x * x) * x**order
    return jnp.where(jnp.abs(x) <= 4, near, _wave(order, jnp.abs(x)) * jnp.sign(x) ** order)


def _second_kind(order: int, x: Array) -> Array:
    def rest(square: np.ndarray) -> np.ndarray:
        x = np.sqrt(square)
        singular = np.log(x) * special.jv(order, x) - order / x
        return (special.yv(order, x) - 2 / math.pi * singular) / x**order

    singular = jnp.log(x) * _first_kind(order, x) - order / x
    near = _smooth(rest, 0, 16, x * x) * x**order + 2 / math.pi * singular
    return jnp.where(x == 0, -jnp.inf, jnp.where(x <= 4, near, _wave(order, x, -1j)))


def _growing(order: int, x: Array) -> Array:
    return (lax.bessel_i1e if order else lax.bessel_i0e)(x) * jnp.exp(jnp.abs(x))


def _decaying(order: int, scaled: bool, x: Array) -> Array:
    sign = 1 if order else -1

    def rest(square: np.ndarray) -> np.ndarray:
        x = np.sqrt(square)
        singular = sign * np.log(x) * special.iv(order, x) + order / x
        return (special.kv(order, x) - singular) / x**order

    singular = sign * jnp.log(x) * _growing(order, x) + order / x
    near = _smooth(rest, 0, 4, x * x) * x**order + singular
    far = _smooth(lambda u: special.kve(order, 1 / u) / u**0.5, 0, 1 / 2, 1 / x) * lax.rsqrt(x)
    near, far = (near * jnp.exp(x), far) if scaled else (near, far * jnp.exp(-x))
    return jnp.where(x == 0, jnp.inf, jnp.where(x <= 2, near, far))


def _airy(x: Array) -> Array:
    size = jnp.abs(x)
    phase = 2 / 3 * size * jnp.sqrt(size)
    left = _wave(1 / 3, phase, np.exp(1j * math.pi / 6)) * jnp.sqrt(size / 3)
    middle = _smooth(lambda x: special.airy(x)[0], -3.5, 2, x)
    decay = _smooth(lambda u: special.kve(1 / 3, 1 / u) / u**0.5, 0, 0.55, 1 / phase)
    right = decay * jnp.exp(-phase) * jnp.sqrt(size / (3 * phase)) / math.pi
    return jnp.where(x < -3.5, left, jnp.where(x <= 2, middle, right))


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "i0": functools.partial(_growing, 0),
    "special_airy_ai": _airy,
    "special_i0e": lax.bessel_i0e,
    "special_i1": functools.partial(_growing, 1),
    "special_i1e": lax.bessel_i1e,
    "special_spherical_bessel_j0": lambda x: jnp.where(
        jnp.isinf(x), 0, jnp.where(x == 0, 1, jnp.sin(x) / x)
    ),
}
for _order in (0, 1):
    _FUNCTIONS |= {
        f"special_bessel_j{_order}": functools.partial(_first_kind, _order),
        f"special_bessel_y{_order}": functools.partial(_second_kind, _order),
        f"special_modified_bessel_i{_order}": functools.partial(_growing, _order),
        f"special_modified_bessel_k{_order}": functools.partial(_decaying, _order, False),
        f"special_scaled_modified_bessel_k{_order}": functools.partial(_decaying, _order, True),
    }
for _name, _function in _FUNCTIONS.items():
    elementwise(getattr(aten, _name))(_function)
