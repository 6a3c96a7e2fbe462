"""The matmuls of a mixture of experts, whose groups of rows have sizes that only the device knows.

The rows are cut into tiles that each lie within one group, and a loop multiplies tile by tile.
The number of tiles has a static bound, so one program serves every routing. It does about 1.5 times
the arithmetic that is needed.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Precision, aten, infers, lowers
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ir.specs import NotLowerable, cast, widened
from torch_xlaplugin._lowering.ops._common import Maybe
from torch_xlaplugin._lowering.ops.matmul import flipped_operands, wide_matmul


def _tiles(ends: Array, rows: int) -> tuple[int, tuple[Array, Array, Array]]:
    """The height of a tile, and for each tile its group, its first row, and its group's end."""
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    is_valid = (starts <= ends) & (ends <= rows)
    require(is_valid, RuntimeError, f"needs offsets that rise to at most {rows}")
    height = max(rows // (2 * len(ends)), 1)
    counts = (ends - starts + height - 1) // height
    number = jnp.arange(min(rows // height + len(ends), rows), dtype=ends.dtype)
    group = (number[:, None] >= counts.cumsum()).sum(1, dtype=ends.dtype)
    # Spare tiles start after the last group's end, and so are empty.
    group = jnp.minimum(group, len(ends) - 1)
    first = starts[group] + (number - (counts.cumsum() - counts)[group]) * height
    return height, (group, first, ends[group])


def _window(rows: int, height: int, first: Array, end: Array) -> tuple[Array, Array]:
    """The start of an in-bounds slice that covers a tile, and which of its rows are the tile's."""
    start = jnp.clip(first, 0, rows - height)
    row = start + jnp.arange(height, dtype=start.dtype)
    return start, ((row >= first) & (row < end))[:, None]


def _by_rows(x: Array, weights: Array, ends: Array, precision: Precision, flipped: bool) -> Array:
    """Each group of the rows of `x` times its own matrix."""
    height, tiles = _tiles(ends, len(x))
    stored = weights.mT if flipped else weights

    def multiply_tile(y: Array, tile: Any) -> tuple[Array, None]:
        start, is_own = _window(len(x), height, *tile[1:])
        weight = lax.dynamic_index_in_dim(stored, tile[0], keepdims=False)
        part = lax.dynamic_slice_in_dim(x, start, height)
        weight = weight.T if flipped else weight
        new = wide_matmul(part, weight, precision=precision, flipped=(False, flipped))
        merged = jnp.where(is_own, cast(new, y.dtype), lax.dynamic_slice_in_dim(y, start, height))
        return lax.dynamic_update_slice_in_dim(y, merged, start, 0), None

    return lax.scan(multiply_tile, jnp.zeros((len(x), weights.shape[2]), x.dtype), tiles)[0]


def _by_sums(a: Array, b: Array, ends: Array, precision: Precision) -> Array:
    """`a.T @ b` for each group of their rows."""
    height, tiles = _tiles(ends, len(a))

    def multiply_tile(y: Array, tile: Any) -> tuple[Array, None]:
        start, is_own = _window(len(a), height, *tile[1:])
        parts = (lax.dynamic_slice_in_dim(x, start, height) for x in (a, b))
        left, right = (jnp.where(is_own, part, 0) for part in parts)
        term = wide_matmul(left.T, right, precision=precision, flipped=(True, False))
        total = lax.dynamic_index_in_dim(y, tile[0]) + term
        return lax.dynamic_update_index_in_dim(y, total, tile[0], 0), None

    zeros = jnp.zeros((len(ends), a.shape[1], b.shape[1]), widened(a.dtype))
    return lax.scan(multiply_tile, zeros, tiles)[0]


@lowers(aten._grouped_mm, probe=False)
def grouped_matmul(
    a: Array, b: Array, ends: Maybe, bias: Maybe, dtype: Any, *, precision: Precision, given: Any
) -> Any:
    if bias is not None or dtype not in (None, a.dtype):
        raise NotLowerable  # Eager refuses a bias, and another result dtype.
    flipped = flipped_operands(given)
    if not a.size or not b.size:
        return 0
    if ends is None:
        return wide_matmul(a, b, precision=precision, flipped=flipped)
    if a.ndim == b.ndim:
        return _by_sums(a.T, b, ends, precision)
    if b.ndim == 3:
        return _by_rows(a, b, ends, precision, flipped[1])
    return _by_rows(b.T, a.mT, ends, precision, not flipped[0]).T


@infers(aten._grouped_mm)
def _(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    """Meta accepts only the inputs that CUDA's fastest kernel supports."""
    torch._check({a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2])
    torch._check(a.dtype == b.dtype and a.is_floating_point())
    torch._check((ends is None) == (a.ndim == b.ndim == 3))
    torch._check(ends is None or (ends.ndim == 1 and ends.dtype == torch.int32 and len(ends) > 0))
    (groups,) = {len(x) for x in (a, b, ends) if x is not None and x.ndim != 2}
    return a.new_empty([groups] * (a.ndim == b.ndim) + [a.shape[-2], b.shape[-1]])
