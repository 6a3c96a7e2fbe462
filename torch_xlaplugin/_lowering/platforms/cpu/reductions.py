"""Sums down columns, and the gradient of a max pool, which XLA:CPU is slow at."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._lowering.frontend.registry import aten
from torch_xlaplugin._lowering.ops._common import summed
from torch_xlaplugin._lowering.ops.pooling import max_pool_gradient
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

_MAX_SMALL_SUM = 1 << 14  # XLA:CPU stores the operand of a larger sum before it sums.
_MIN_ELEMENTS_FOR_A_THREAD = 1 << 16

# XLA:CPU neither vectorises a scatter nor spreads it over threads.
_MIN_POOL_ELEMENTS = 1 << 13


def _sums_columns(x: Array, *, axes: Sequence[int]) -> bool:
    rows = math.prod(x.shape[: len(axes)])
    is_leading = tuple(axes) == tuple(range(len(axes))) and 1 < rows < x.size
    return is_leading and x.dtype in (jnp.float32, jnp.float64)


@replaces(summed, "cpu", "column_sums", when=_sums_columns)
def _column_sums(x: Array, *, axes: Sequence[int]) -> Array:
    rows, shape = math.prod(x.shape[: len(axes)]), x.shape[len(axes) :]
    # XLA:CPU sums a small array's columns one by one, and computes its operand again to do so.
    if x.size <= _MAX_SMALL_SUM:
        return (jnp.ones(rows, x.dtype) @ x.reshape(rows, -1)).reshape(shape)
    # It walks a large array with strided reads, which takes five times as long as ATen does.
    like = ShapeDtypeStruct([x.size // rows], x.dtype)
    split = 1 if like.size >= rows else 0
    arguments = [kernels.operand(x.reshape(rows, -1), split), [0], False, None]
    slices = min(max(rows, like.size), x.size // _MIN_ELEMENTS_FOR_A_THREAD)
    results = {0: kernels.result(like, 0 if split else None)}
    return kernels.call_aten(aten.sum.dim_IntList, arguments, results, slices)[0].reshape(shape)


def _suits_pool(grad: Array, x: Array, where: Array, **_: Any) -> bool:
    return x.size >= _MIN_POOL_ELEMENTS


@replaces(max_pool_gradient, "cpu", "max_pool_backward", when=_suits_pool)
def _max_pool(grad: Array, x: Array, where: Array, *, rank: int, window: Any, ceil: bool) -> Array:
    # ATen trusts the positions, and after a failed step they may be anything.
    where = jnp.clip(where, 0, math.prod(x.shape[-rank:]) - 1)
    order = kernels.channels_last(x) if rank == 2 and x.ndim == 4 else None
    tensors = [kernels.operand(tensor, 0, order) for tensor in (grad, x, where)]
    op = getattr(aten, f"max_pool{rank}d_with_indices_backward").grad_input
    arguments = [*tensors[:2], *window, ceil, tensors[2]]
    return kernels.call_aten(op, arguments, {0: kernels.result(x, 0, order)}, len(x))[0]
