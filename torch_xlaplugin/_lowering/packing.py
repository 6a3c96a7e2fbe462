"""Joins small arrays into one vector, and takes such a vector apart."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.selection import replaceable

MIN_MEMBERS = 16  # Fewer small arrays are not worth joining.


@replaceable
def split(x: Array, *, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """The elements of `x` in order, as arrays of these shapes."""
    return list(map(lax.reshape, lax.split(x.ravel(), list(map(math.prod, shapes))), shapes))


def elements(vector: Array) -> list[Array]:
    return split(vector, shapes=[()] * len(vector))


@replaceable
def join(*arrays: Array) -> Array:
    """Flattens arrays of one dtype into one vector."""
    return jnp.concatenate([x.ravel() for x in arrays])


def is_small(x: Any) -> bool:
    """Whether joining and splitting `x` costs less than giving it its own buffer or kernel."""
    return 0 < x.size * x.dtype.itemsize <= 1 << 14
