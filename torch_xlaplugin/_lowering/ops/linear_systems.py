"""Cholesky and LU factorisations, and the solves, inverses and determinants built on them."""

import functools
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers, rewrites
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ir.specs import NotLowerable, Operand

# Factorisations are too sensitive to rounding for TF32 or bfloat16 matmuls.
exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def conj_transpose(a: Array) -> Array:
    return jnp.conj(a.mT)


def is_vector(a: Any, b: Any) -> bool:
    """Whether torch takes the right-hand side `b` as a batch of vectors."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)


def _first(flags: Array) -> Array:
    """LAPACK's `info`: the index of the first flag counted from 1, or 0 if there is none."""
    return jnp.argmax(jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(1, 0)]), -1).astype(jnp.int32)


def _triangular(a: Array, b: Array, *, left: bool = True, **options: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, **options) if b.size else b


@lowers(aten._linalg_check_errors, probe=False)
def check_errors(info: Array, name: str, *, is_matrix: bool) -> None:
    problem = "not positive-definite" if "cholesky" in name else "singular"
    error = RuntimeError if "_factor" in name else torch.linalg.LinAlgError
    require(info == 0, error, f"found that the input of {name} is {problem}", at_call=True)


def _register_checked(op: Any, name: str) -> None:
    @rewrites(op, when=lambda *_, check_errors, **__: check_errors)
    def checked(a: torch.Tensor, *rest: Any, check_errors: bool, **options: Any) -> Any:
        results = op(a, *rest, **options)
        aten._linalg_check_errors(results[-1], name, is_matrix=a.ndim == 2)
        return results


_register_checked(aten.linalg_cholesky_ex, "linalg.cholesky_ex")
_register_checked(aten.linalg_inv_ex, "linalg.inv_ex")
_register_checked(aten.linalg_lu_factor_ex, "torch.linalg.lu_factor_ex")
_register_checked(aten._linalg_solve_ex, "torch.linalg.solve_ex")


def _cholesky_until_failure(a: Array) -> tuple[Array, Array]:
    """Column by column, stopping at the first leading minor that is not positive."""
    index = jnp.arange(a.shape[-1])

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, info = state
        pivot = a[..., k, k].real
        info = jnp.where((info == 0) & ~(pivot > 0), k + 1, info).astype(jnp.int32)
        column = (a[..., k] / jnp.sqrt(pivot)[..., None])[..., None]
        rest = jnp.where(index > k, a - column * conj_transpose(column), a)
        return jnp.where(info[..., None, None] == 0, jnp.where(index == k, column, rest), a), info

    return lax.fori_loop(0, len(index), eliminate, (a, jnp.zeros(a.shape[:-2], jnp.int32)))


@lowers(aten.linalg_cholesky_ex)
def cholesky_ex(a: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Any]:
    if not a.size:
        return a, 0
    a = conj_transpose(a) if upper else a
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    # XLA reports failure as NaN, and does not say where.
    factor, info = lax.cond(
        (_diagonal(factor).real > 0).all(),
        lambda: (factor, jnp.zeros(a.shape[:-2], jnp.int32)),
        lambda: _cholesky_until_failure(a),
    )
    return conj_transpose(jnp.tril(factor)) if upper else jnp.tril(factor), info


if hasattr(aten, "cholesky"):  # Removed in torch 2.14.

    @rewrites(aten.cholesky)
    def cholesky(a: torch.Tensor, upper: bool) -> torch.Tensor:
        return torch.linalg.cholesky(a, upper=upper)


@lowers(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    solve = functools.partial(_triangular, conj_transpose(factor) if upper else factor, lower=True)
    return solve(solve(b), transpose_a=True, conjugate_a=True)


@infers(aten.cholesky_solve)
def _(b: torch.Tensor, factor: torch.Tensor, upper: bool) -> Any:
    # Eager's `out=` overload gives a contiguous result.
    return aten.cholesky_solve(b, factor, upper).contiguous()


@lowers(aten.cholesky_inverse)
def cholesky_inverse(factor: Array, upper: bool) -> Array:
    require(_diagonal(factor) != 0, torch.linalg.LinAlgError, "got a singular factor")
    return cholesky_solve(_identity_like(factor), factor, upper)


@lowers(aten.linalg_solve_triangular)
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    return _triangular(a, b, left=left, lower=not upper, unit_diagonal=unitriangular)


@lowers(aten.triangular_solve)
def triangular_solve(b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> Any:
    return _triangular(a, b, lower=not upper, transpose_a=transpose, unit_diagonal=unit), a


@lowers(aten.linalg_lu_factor_ex)
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    if not pivot:
        raise NotLowerable("XLA always pivots")
    if not a.size:
        pivots = jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), jnp.int32)
        return a, pivots, jnp.zeros(a.shape[:-2], jnp.int32)
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots + 1, _first(_diagonal(factors) == 0)


def _permutation(pivots: Array, size: int) -> Array:
    require((pivots >= 1) & (pivots <= size), RuntimeError, f"got a pivot outside [1, {size}]")
    return lax.linalg.lu_pivots_to_permutation(jnp.clip(pivots - 1, 0, size - 1), size)


@lowers(aten.lu_unpack)
def lu_unpack(factors: Array, pivots: Array, data: bool, with_pivots: bool) -> tuple[Array, ...]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    swaps = lower = upper = jnp.zeros(0, factors.dtype)
    if with_pivots:
        order = _permutation(pivots, rows)[..., None, :] if pivots.size else jnp.arange(rows)
        swaps = order == jnp.arange(rows)[:, None]
    if data:
        lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
        upper = jnp.triu(factors[..., :rank, :])
    return swaps, lower, upper


@lowers(aten.linalg_lu)
def lu(a: Array, *, pivot: bool) -> tuple[Array, ...]:
    factors, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(factors, pivots, True, True)


@lowers(aten.linalg_lu_solve)
def lu_solve(
    factors: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return conj_transpose(lu_solve(factors, pivots, conj_transpose(b), adjoint=not adjoint))
    b = jnp.broadcast_to(b, jnp.broadcast_shapes(factors.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if not b.size:
        return b
    order = _permutation(pivots, b.shape[-2])

    def permuted(x: Array, order: Array) -> Array:
        order = jnp.broadcast_to(order, x.shape[:-1])[..., None]
        return jnp.take_along_axis(x, order, -2, mode="clip")

    solve = functools.partial(_triangular, factors, transpose_a=adjoint, conjugate_a=adjoint)
    if adjoint:
        x = solve(solve(b, lower=False), lower=True, unit_diagonal=True)
        return permuted(x, jnp.argsort(order))
    return solve(solve(permuted(b, order), lower=True, unit_diagonal=True), lower=False)


@lowers(aten._linalg_solve_ex)
def solve(a: Array, b: Array, *, left: bool, check_errors: bool) -> tuple[Array, ...]:
    factors, pivots, info = lu_factor(a)
    x = lu_solve(factors, pivots, b[..., None] if is_vector(a, b) else b, left=left)
    return x, factors, pivots, info


@lowers(aten.linalg_inv_ex)
def inverse(a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    factors, pivots, info = lu_factor(a)
    return lu_solve(factors, pivots, _identity_like(a)), info


def _parity(pivots: Array) -> Array:
    return 1 - 2 * ((pivots != jnp.arange(1, pivots.shape[-1] + 1)).sum(-1) % 2)


@lowers(aten._linalg_det)
def det(a: Array) -> tuple[Array, ...]:
    factors, pivots, _ = lu_factor(a)
    return _diagonal(factors).prod(-1) * _parity(pivots).astype(a.dtype), factors, pivots


@lowers(aten._linalg_slogdet)
def slogdet(a: Array) -> tuple[Array, ...]:
    factors, pivots, _ = lu_factor(a)
    diagonal = _diagonal(factors)
    sign = jnp.sign(diagonal).prod(-1) * _parity(pivots).astype(a.dtype)
    return sign, jnp.log(jnp.abs(diagonal)).sum(-1), factors, pivots


def _is_factored_transposed(a: Any) -> bool:
    """Eager factors the transpose of a contiguous real matrix, and its gradients rely on that."""
    if not isinstance(a, Operand) or len(a.shape) < 2 or a.dtype.is_complex:
        return False
    like = a.empty("meta")
    return a.shape[-1] == a.shape[-2] and like.is_contiguous() and not like.mT.is_contiguous()


@rewrites(aten._linalg_det, when=_is_factored_transposed)
def det_of_transpose(a: torch.Tensor) -> Any:
    return aten._linalg_det(a.mT)


@rewrites(aten._linalg_slogdet, when=_is_factored_transposed)
def slogdet_of_transpose(a: torch.Tensor) -> Any:
    return aten._linalg_slogdet(a.mT)
