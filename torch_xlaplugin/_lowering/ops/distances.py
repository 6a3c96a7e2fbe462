"""Distances between all pairs of rows."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers


def _length(difference: Array, p: float) -> Array:
    size = jnp.abs(difference)
    if p == 0:
        return jnp.minimum(jnp.ceil(size), 1).sum(-1)
    if p == math.inf:
        return size.max(-1, initial=0)
    return lax.sqrt((size * size).sum(-1)) if p == 2 else (size**p).sum(-1) ** (1 / p)


def _slope(grad: Array, difference: Array, length: Array, p: float) -> Array:
    grad, length, size = grad[..., None], length[..., None], jnp.abs(difference)
    if p == 0:
        return jnp.zeros_like(difference)
    share: Any = size == length if p == math.inf else (size / length) ** (p - 1)
    return jnp.where((length == 0) | (size == 0), 0, jnp.sign(difference) * share * grad)


def _differences(a: Array, b: Array) -> Array:
    return a[..., :, None, :] - b[..., None, :, :]


@lowers(aten._cdist_forward, promote="widen")
def cdist(a: Array, b: Array, p: float, mode: int | None) -> Array:
    return _length(_differences(a, b), p)


@lowers(aten._cdist_backward, promote="widen")
def cdist_backward(grad: Array, a: Array, b: Array, p: float, lengths: Array) -> Array:
    if not lengths.size:
        return jnp.zeros(())
    return _slope(grad, _differences(a, b), lengths, p).sum(-2)


@lowers(aten._pdist_forward, promote="widen")
def pdist(x: Array, p: float) -> Array:
    first, second = jnp.triu_indices(len(x), 1)
    return _length(x[first] - x[second], p)


@lowers(aten._pdist_backward, promote="widen")
def pdist_backward(grad: Array, x: Array, p: float, lengths: Array) -> Array:
    if not lengths.size:
        return jnp.zeros_like(x)
    rows = lax.iota(np.int64, len(x))
    low, high = jnp.minimum(rows[:, None], rows), jnp.maximum(rows[:, None], rows)
    # On the diagonal this is the index of some other pair, but there the difference is zero.
    pair = low * (2 * len(x) - low - 3) // 2 + high - 1
    return cdist_backward(grad[pair], x, x, p, lengths[pair])
