"""Orthogonal and spectral factorisations, least squares, and the matrix exponential."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers, rewrites
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ops.linear_systems import conj_transpose, exact_matmul, is_vector


def _finite(a: Array) -> Array:
    """LAPACK may never return from a matrix that is not finite."""
    require(jnp.isfinite(a), torch.linalg.LinAlgError, "got a matrix with non-finite values")
    return jnp.where(jnp.isfinite(a), a, 0)


@lowers(aten.linalg_qr)
def qr(a: Array, mode: str) -> tuple[Array, Array]:
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return jnp.zeros(0, a.dtype) if mode == "r" else q, r


@lowers(aten.geqrf)
def geqrf(a: Array) -> tuple[Array, Array]:
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


@infers(aten.geqrf)
def _(a: torch.Tensor) -> Any:
    torch._check(a.ndim >= 2)
    return a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], min(a.shape[-2:]))


@lowers(aten.linalg_householder_product)
def householder_product(reflectors: Array, scales: Array) -> Array:
    if not scales.size:
        return jnp.eye(reflectors.shape[-2], reflectors.shape[-1], dtype=reflectors.dtype)
    return lax.linalg.householder_product(reflectors, scales)


@lowers(aten.ormqr)
def ormqr(reflectors: Array, scales: Array, other: Array, left: bool, transpose: bool) -> Array:
    if not scales.size:
        return other
    reflectors = reflectors[..., : scales.shape[-1]]
    return lax.linalg.ormqr(reflectors, scales, other, left=left, transpose=transpose)


@lowers(aten._linalg_svd)
def svd(a: Array, full: bool, vectors: bool, *, driver: str | None = None) -> Any:
    if vectors:
        return lax.linalg.svd(_finite(a), full_matrices=full)
    nothing = jnp.zeros(0, a.dtype)
    return nothing, lax.linalg.svd(_finite(a), full_matrices=False, compute_uv=False), nothing


@infers(aten._linalg_svd)
def _(a: torch.Tensor, full: bool, vectors: bool, *, driver: str | None) -> Any:
    # Meta lays the right vectors out as cuSOLVER does.
    u, values, vh = aten._linalg_svd(a, full, vectors)
    torch._check(driver is None)
    return u, values, vh.mT.contiguous().mT if vectors else vh


@lowers(aten._linalg_eigh)
def eigh(a: Array, triangle: str, with_vectors: bool) -> tuple[Array, Array]:
    lower = triangle.upper() == "L"
    a = _finite(jnp.tril(a) if lower else jnp.triu(a))
    vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    return values, vectors if with_vectors else jnp.zeros(0, a.dtype)


def _hermitian(vectors: Array, values: Array) -> Array:
    a = exact_matmul(vectors * values[..., None, :], conj_transpose(vectors))
    return (a + conj_transpose(a)) / 2


if hasattr(aten, "linalg_polar"):  # Both are new in torch 2.14.

    @lowers(aten.linalg_polar)
    def polar(a: Array) -> tuple[Array, Array]:
        u, values, vh = svd(a, False, True)
        return exact_matmul(u, vh), _hermitian(conj_transpose(vh), values)

    @lowers(aten.linalg_matrix_sqrth)
    def matrix_sqrth(a: Array) -> Array:
        finite = jnp.isfinite(jnp.tril(a)).all((-2, -1), keepdims=True)
        values, vectors = eigh(jnp.where(finite, a, 0), "L", True)
        return jnp.where(finite, _hermitian(vectors, jnp.sqrt(jnp.maximum(values, 0))), jnp.nan)


def _inverted(values: Array, absolute: Any, relative: Any) -> tuple[Array, Array]:
    """The reciprocals of the values that exceed the tolerance, and a mask of those values."""
    size = jnp.abs(values)
    limit = jnp.maximum(absolute, relative * size.max(-1, initial=0))
    kept = size > limit[..., None].astype(size.dtype)
    return jnp.where(kept, 1 / values, 0), kept


def _rounding_level(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps) * max(a.shape[-2:])


@lowers(aten.linalg_pinv.atol_rtol_tensor)
def pinv(a: Array, *, atol: Array | None, rtol: Array | None, hermitian: bool) -> Array:
    absolute = jnp.zeros(()) if atol is None else atol
    relative = jnp.where(absolute > 0, 0, _rounding_level(a)) if rtol is None else rtol
    if hermitian:
        values, u = eigh(a, "L", True)
        vh = conj_transpose(u)
    else:
        u, values, vh = svd(a, False, True)
    reciprocals = _inverted(values, absolute, relative)[0]
    return exact_matmul(conj_transpose(vh) * reciprocals[..., None, :], conj_transpose(u))


@lowers(aten.linalg_lstsq, probe=False)
def lstsq(a: Array, b: Array, rcond: float | None, *, driver: str | None) -> tuple[Array, ...]:
    driver, tall = (driver or "gelsy").lower(), a.shape[-2] > a.shape[-1]
    b = b[..., None] if is_vector(a, b) else b
    u, values, vh = svd(a, False, True)
    level = _rounding_level(a) if rcond is None else rcond
    level = float(jnp.finfo(a.dtype).eps) if level < 0 else level
    reciprocals, kept = _inverted(values, 0, 0 if driver == "gels" else level)
    if driver == "gels":
        require(kept, torch.linalg.LinAlgError, "got a matrix that does not have full rank")
    x = exact_matmul(
        conj_transpose(vh), reciprocals[..., None] * exact_matmul(conj_transpose(u), b)
    )
    nothing, residuals = jnp.zeros(0), jnp.square(jnp.abs(exact_matmul(a, x) - b)).sum(-2)
    if driver == "gels":
        return x, residuals if tall else nothing, nothing, nothing
    return x, nothing, kept.sum(-1), nothing if driver == "gelsy" else values


@infers(aten.linalg_lstsq)
def _(a: torch.Tensor, b: torch.Tensor, rcond: Any, *, driver: str | None) -> Any:
    driver, (rows, columns) = (driver or "gelsy").lower(), a.shape[-2:]
    torch._check(driver in ("gels", "gelsy", "gelsd", "gelss") and a.dtype == b.dtype)
    torch._check(a.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128))
    vector = is_vector(a, b)
    b = b[..., None] if vector else b
    torch._check(a.ndim == b.ndim and b.shape[-2] == rows)
    batch, real = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.dtype.to_real()
    x = a.new_empty(*batch, b.shape[-1], columns).mT
    has_residuals = driver == "gels" and rows > columns
    has_values = driver in ("gelsd", "gelss")
    return (
        x[..., 0] if vector else x,
        a.new_empty((*batch, b.shape[-1]) if has_residuals else 0, dtype=real),
        a.new_empty(0 if driver == "gels" else a.shape[:-2], dtype=torch.int64),
        a.new_empty((*a.shape[:-2], min(rows, columns)) if has_values else 0, dtype=real),
    )


def _may_have_residuals(a: Any, b: Any, rcond: Any, *, driver: str | None) -> bool:
    tall = len(a.shape) >= 2 and a.shape[-2] > a.shape[-1]
    return tall and (driver or "").lower() in ("gelsd", "gelss")


@rewrites(aten.linalg_lstsq, when=_may_have_residuals)
def lstsq_with_residuals(a: torch.Tensor, b: torch.Tensor, rcond: Any, *, driver: str) -> Any:
    """There are residuals only if every matrix has full rank, which takes one read to know."""
    x, residuals, rank, _ = aten.linalg_lstsq(a, b, rcond, driver="gelsy")
    if (rank == a.shape[-1]).all():
        error = a @ x[..., None] - b[..., None] if is_vector(a, b) else a @ x - b
        residuals = error.abs().square().sum(-2)
    return x, residuals, rank, torch.linalg.svdvals(a)


@lowers(aten.linalg_matrix_exp, promote="widen")
def matrix_exp(a: Array) -> Array:
    """Twenty terms of the Taylor series for a scaled matrix, which is then squared back."""
    if a.shape[-1] == 1:
        return jnp.exp(a)
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    # Up to this norm, the terms left out are below the rounding error.
    reach = 1 if norm.dtype == jnp.float64 else 3
    halvings = jnp.where(jnp.isfinite(norm), jnp.maximum(jnp.frexp(norm / reach)[1], 0), 0)
    a = a * jnp.ldexp(jnp.ones_like(norm), -halvings)
    square = exact_matmul(a, a)
    powers = jnp.eye(a.shape[-1], dtype=a.dtype), a, square, exact_matmul(square, a)
    fourth = exact_matmul(square, square)
    blocks = [
        sum(power * (1 / math.factorial(first + k)) for k, power in enumerate(powers))
        for first in range(16, -1, -4)
    ]
    series = functools.reduce(lambda total, block: exact_matmul(total, fourth) + block, blocks)
    result = lax.fori_loop(
        0, halvings.max(), lambda k, x: jnp.where(k < halvings, exact_matmul(x, x), x), series
    )
    return jnp.where(jnp.isfinite(norm), result, jnp.nan)
