"""Sampling an image or a volume at computed positions."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(place: Array, extent: int, padding: int, corners: bool) -> Array:
    """Written with `where`, so that the slope at each kink is the one that eager picks."""
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION and extent > 1:
        low, span = (0, extent - 1) if corners else (-0.5, extent)
        distance = jnp.where(place < low, low - place, place - low)
        phase = distance % (2 * span)
        place = jnp.where(phase < span, phase, 2 * span - phase) + low
    return jnp.where(place > 0, jnp.where(place < extent - 1, place, extent - 1), 0)


def _cubic_weights(t: Array) -> list[Array]:
    a = -0.75
    near = [((a + 2) * x - (a + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [(((x - 5) * x + 8) * x - 4) * a for x in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _taps(unit: Array, extent: int, mode: int, padding: int, corners: bool) -> list[list[Array]]:
    """The places along one axis that each sample reads, each with its weight."""
    place = (unit + 1) * ((extent - 1) / 2) if corners else (unit + 1) * (extent / 2) - 0.5
    if mode == _CUBIC:
        first = jnp.floor(place)
        weights = enumerate(_cubic_weights(place - first), -1)
        return [[_padded(first + k, extent, padding, corners), weight] for k, weight in weights]
    place = _padded(place, extent, padding, corners)
    if mode == _NEAREST:
        return [[lax.round(place, lax.RoundingMethod.TO_NEAREST_EVEN), jnp.ones_like(place)]]
    first = jnp.floor(place)
    return [[first, 1 - (place - first)], [first + 1, place - first]]


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, promote="widen")
def grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    extents, samples = x.shape[2:], grid.shape[1:-1]
    planes = x.reshape(*x.shape[:2], math.prod(extents))
    # The grid names the innermost axis first.
    units = jnp.unstack(grid.reshape(len(grid), 1, math.prod(samples), len(extents)), axis=-1)[::-1]
    axes = [_taps(u, n, mode, padding, corners) for u, n in zip(units, extents, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        flat, inside, weight = jnp.int32(0), jnp.bool(True), jnp.ones((), x.dtype)
        for (place, share), extent in zip(corner, extents, strict=True):
            flat, weight = flat * extent + place.astype(jnp.int32), weight * share
            inside &= (place >= 0) & (place < extent)
        values = jnp.take_along_axis(planes, jnp.where(inside, flat, 0), 2, mode="clip")
        # Eager's kernel for volumes skips an out-of-bounds corner, even if its weight is NaN.
        weight = jnp.where(inside, weight, 0) if len(extents) == 3 else weight
        terms.append(jnp.where(inside, values, 0) * weight)
    return functools.reduce(jnp.add, terms).reshape(*x.shape[:2], *samples)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, promote="widen")
def grid_sample_backward(
    grad: Array, x: Array, grid: Array, mode: int, padding: int, corners: bool, wanted: list[bool]
) -> tuple[Array | None, Array]:
    sample = functools.partial(grid_sample, mode=mode, padding=padding, corners=corners)
    d_input, d_grid = jax.vjp(sample, x, grid)[1](grad)
    return d_input if wanted[0] else None, d_grid
