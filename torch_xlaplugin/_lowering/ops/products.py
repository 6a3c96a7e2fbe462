"""Matrix products."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering import native
from torch_xlaplugin._lowering.ops._common import is_inexact
from torch_xlaplugin._lowering.registry import Precision, Scalar, aten, lowers
from torch_xlaplugin._lowering.specs import cast, widened

# Multiply-adds. Below this a call into ATen, or a second thread, costs more than it saves.
_MIN_WORK_FOR_ATEN = 1 << 19
_MIN_WORK_FOR_A_THREAD = 1 << 21

_MAX_SMALL_MATRIX = 1 << 14
_MIN_SMALL_WORK = 1 << 13  # Below this XLA compiles a loop of its own.
_MAX_THIN_ROWS = 8
_MIN_SIDE_TO_SKIP = 64  # Below this, to pick out rows takes as long as to multiply them.

_OWN = torch.ops.xlaplugin


def _is_thin(a: Array) -> bool:
    """Whether csrc/kernels/thin_product.cpp takes it on the left."""
    return a.ndim == 2 and len(a) <= _MAX_THIN_ROWS and native.for_products(a.dtype) == jnp.float32


def _kernel(a: Array, b: Array) -> Any:
    if a.ndim > 2:
        return aten.bmm.out
    if _is_thin(a):
        return _OWN.thin_product.default
    is_wide = min(*a.shape, b.shape[1]) >= _MIN_SIDE_TO_SKIP
    may_skip = is_wide and native.for_products(a.dtype) == jnp.float32
    return _OWN.skipping_product.default if may_skip else aten.mm.out


def product_by_aten(a: Array, b: Array, flipped: tuple[bool, ...] = (False, False)) -> Array:
    """`a @ b` on CPU. A `flipped` operand is the transpose of what lies in memory."""
    *batch, rows, inner = a.shape
    like = ShapeDtypeStruct((*batch, rows, b.shape[-1]), a.dtype)
    # Each thread packs all of the operand that it does not share, so the larger one is shared.
    if batch and batch[0] >= threads.count():
        splits: tuple[int | None, ...] = 0, 0, 0
    elif rows >= b.shape[-1]:
        splits = len(batch), None, len(batch)
    else:
        splits = None, len(batch) + 1, len(batch) + 1
    swapped = [*range(len(batch)), len(batch) + 1, len(batch)]
    operands = [
        native.factor(x, split, swapped if flip else None)
        for x, split, flip in zip((a, b), splits, flipped, strict=False)
    ]
    # With few rows the time goes to fetching the other operand, at about 8 multiply-adds a number.
    work = max(like.size * inner, 8 * max(a.size, b.size))
    slices = min(like.shape[splits[2]], work // _MIN_WORK_FOR_A_THREAD)
    (y,) = native.call_aten(_kernel(a, b), operands, {0: native.product(like, splits[2])}, slices)
    return cast(y, widened(a.dtype))


def _flipped(given: dict[str, Any]) -> tuple[bool, ...]:
    strides = (given[name].strides for name in "ab" if name in given)
    return tuple(len(each) > 1 and each[-2] == 1 != each[-1] for each in strides)


def wide_product(a: Array, b: Array, precision: Precision, flipped: tuple[bool, ...]) -> Array:
    """Half precision is multiplied as it is, and summed in float32.

    A processor with bfloat16 instructions rounds a large product of that dtype, as cuBLAS does.
    """

    def portable(a: Array, b: Array) -> list[Array]:
        sum_dtype = widened(a.dtype)
        return [jnp.matmul(a, b, precision=precision.matmul, preferred_element_type=sum_dtype)]

    def by_aten(a: Array, b: Array) -> list[Array]:
        return [product_by_aten(a, b, flipped)]

    if not native.are_fixed(a, b):
        return portable(a, b)[0]
    work = a.size * b.shape[-1]
    if a.ndim == b.ndim == 2 and widened(a.dtype) == jnp.float32 and 1 not in (len(a), b.shape[1]):
        is_small = max(a.size, b.size, len(a) * b.shape[1]) <= _MAX_SMALL_MATRIX
        if is_small and work >= _MIN_SMALL_WORK:
            return native.by_platform([a, b], portable, cpu=native.small_product)[0]
    is_large = b.ndim > 1 and (
        work >= _MIN_WORK_FOR_ATEN or (_is_thin(a) and b.size > _MAX_SMALL_MATRIX)
    )
    suits_aten = is_large and jnp.issubdtype(a.dtype, jnp.floating)
    return native.by_platform([a, b], portable, cpu=by_aten if suits_aten else None)[0]


def _suits_cublas(a: Array, b: Array) -> bool:
    """For a result in half precision. Of a product with a vector XLA makes its own reduction."""
    is_half = a.dtype in (jnp.float16, jnp.bfloat16)
    return is_half and b.ndim > 1 and 1 not in (a.shape[-2], b.shape[-1])


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Array, b: Array, *, precision: Precision, given: dict[str, Any]) -> Array:
    def portable(a: Array, b: Array) -> list[Array]:
        return [cast(wide_product(a, b, precision, _flipped(given)), a.dtype)]

    def narrow(a: Array, b: Array) -> list[Array]:
        """cuBLAS sums in float32 all the same, and writes half as much."""
        return [jnp.matmul(a, b, precision=precision.matmul)]

    return native.by_platform([a, b], portable, cuda=narrow if _suits_cublas(a, b) else None)[0]


@lowers(aten.vdot)
def vdot(a: Array, b: Array, *, precision: Precision) -> Array:
    return matmul(jnp.conj(a), b, precision=precision, given={})


def _scaled_sum(x: Array, product: Array, beta: Any, alpha: Any) -> Array:
    beta, alpha = cast(beta, product.dtype), cast(alpha, product.dtype)
    # With beta 0, NaN in `x` does not spread.
    return product * alpha + jnp.where(beta == 0, 0, cast(x, product.dtype) * beta)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(
    x: Array, a: Array, b: Array, *, beta: Scalar, alpha: Scalar, precision: Precision, given: Any
) -> Array:
    beta, alpha = jnp.asarray(beta), jnp.asarray(alpha)

    def portable(x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> list[Array]:
        product = wide_product(a, b, precision, _flipped(given))
        return [cast(_scaled_sum(x, product, beta, alpha), a.dtype)]

    def with_bias(x: Array, a: Array, b: Array, beta: Array, alpha: Array) -> list[Array]:
        """In this form XLA gives the bias to cuBLAS, which adds it before it rounds and writes."""

        def times(term: Array, factor: Array) -> Array:
            scaled = cast(cast(term, jnp.float32) * cast(factor, jnp.float32), term.dtype)
            return jnp.where(factor == 1, term, scaled)

        product = jnp.matmul(a, b, precision=precision.matmul)
        return [times(product, alpha) + jnp.where(beta == 0, 0, times(x, beta))]

    # This is how `linear` calls it. A fraction might be there to keep a product from overflowing.
    is_linear = x.ndim == 1 and a.ndim == 2 and not any(map(is_inexact, (beta, alpha)))
    on_cuda = with_bias if is_linear and _suits_cublas(a, b) else None
    return native.by_platform([x, a, b, beta, alpha], portable, cuda=on_cuda)[0]


@lowers(aten.addbmm)
def addbmm(
    x: Array, a: Array, b: Array, *, beta: Scalar, alpha: Scalar, precision: Precision, given: Any
) -> Array:
    return _scaled_sum(x, wide_product(a, b, precision, _flipped(given)).sum(0), beta, alpha)
