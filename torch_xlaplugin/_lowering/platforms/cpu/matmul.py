"""Matmuls on the CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering.frontend.registry import aten
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops.matmul import wide_matmul
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

# Multiply-adds. Below this a call into ATen, or a second thread, costs more than it saves.
_MIN_WORK_FOR_ATEN = 1 << 19
_MIN_WORK_FOR_A_THREAD = 1 << 21

_MAX_SMALL_MATRIX = 1 << 14
_MIN_SMALL_WORK = 1 << 13  # Below this XLA compiles a loop of its own.
_MAX_THIN_ROWS = 8
_MIN_SIDE_TO_SKIP = 64  # Below this, finding zero rows costs as much as multiplying them.

_OWN = torch.ops.xlaplugin
_SMALL_MATMUL = kernels.handler("small_matmul")


def _is_thin(a: Array) -> bool:
    """Whether csrc/cpu/thin_matmul.cpp accepts `a` as its left operand."""
    is_float32 = kernels.matmul_dtype(a.dtype) == jnp.float32
    return a.ndim == 2 and a.shape[0] <= _MAX_THIN_ROWS and is_float32


def _kernel(a: Array, b: Array) -> Any:
    if a.ndim > 2:
        return aten.bmm.out
    if _is_thin(a):
        return _OWN.thin_matmul.default
    is_wide = min(*a.shape, b.shape[1]) >= _MIN_SIDE_TO_SKIP
    may_skip = is_wide and kernels.matmul_dtype(a.dtype) == jnp.float32
    return _OWN.skipping_matmul.default if may_skip else aten.mm.out


def _is_small(a: Array, b: Array, **_: Any) -> bool:
    """Whether all three matrices fit the nearest caches."""
    if not (a.ndim == b.ndim == 2 and widened(a.dtype) == jnp.float32):
        return False
    rows, columns = a.shape[0], b.shape[1]
    fit = max(a.size, b.size, rows * columns) <= _MAX_SMALL_MATRIX
    return fit and 1 not in (rows, columns) and a.size * columns >= _MIN_SMALL_WORK


@replaces(wide_matmul, "cpu", "small_matmul", when=_is_small)
def _small(a: Array, b: Array, **_: Any) -> Array:
    like = ShapeDtypeStruct((len(a), b.shape[1]), jnp.float32)
    return jax.ffi.ffi_call(_SMALL_MATMUL, like)(cast(a, jnp.float32), cast(b, jnp.float32))


def _is_large(a: Array, b: Array, **_: Any) -> bool:
    has_work = a.size * b.shape[-1] >= _MIN_WORK_FOR_ATEN
    pays = has_work or (_is_thin(a) and b.size > _MAX_SMALL_MATRIX)
    return pays and b.ndim > 1 and jnp.issubdtype(a.dtype, jnp.floating)


@replaces(wide_matmul, "cpu", "large_matmul", when=_is_large)
def matmul_by_aten(a: Array, b: Array, flipped: Sequence[bool] = (False, False), **_: Any) -> Array:
    """`a @ b`. With bfloat16 instructions, a bfloat16 result is rounded to it, as in cuBLAS."""
    *batch, rows, inner = a.shape
    like = ShapeDtypeStruct((*batch, rows, b.shape[-1]), a.dtype)
    # Each thread packs the whole of the operand that is not split, so split the larger one.
    if batch and batch[0] >= threads.count():
        splits: tuple[int | None, ...] = 0, 0, 0
    elif rows >= b.shape[-1]:
        splits = len(batch), None, len(batch)
    else:
        splits = None, len(batch) + 1, len(batch) + 1
    swapped = [*range(len(batch)), len(batch) + 1, len(batch)]
    operands = [
        kernels.mm_operand(x, split, swapped if flip else None)
        for x, split, flip in zip((a, b), splits, flipped, strict=False)
    ]
    # With few rows the time goes to fetching the other operand, at about 8 multiply-adds a number.
    work = max(like.size * inner, 8 * max(a.size, b.size))
    slices = min(like.shape[splits[2]], work // _MIN_WORK_FOR_A_THREAD)
    results = {0: kernels.mm_result(like, splits[2])}
    (y,) = kernels.call_aten(_kernel(a, b), operands, results, slices)
    return cast(y, widened(a.dtype))
