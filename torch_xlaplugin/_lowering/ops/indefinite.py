"""The Bunch-Kaufman factorisation of symmetric indefinite matrices, in LAPACK's packed form.

Each step eliminates a block of one or two columns. A block of one is handled as a block of two
whose second half is the identity. A negative pivot marks both columns of a block of two.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ops.linear_systems import exact_matmul

# The threshold that minimises the bound on the growth of elements.
_ALPHA = (1 + math.sqrt(17)) / 8


def _mirrored(a: Array, hermitian: bool) -> Array:
    return jnp.conj(a.T) if hermitian else a.T


def _exchange(size: int, i: Array, j: Array) -> Array:
    return jnp.arange(size).at[i].set(j).at[j].set(i)


def _block(a: Array, k: Array, double: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    """The indices of the block's two columns, their part below the block, and its inverse."""
    pair = jnp.stack([k, k + double])
    below = (jnp.arange(len(a))[:, None] > pair[1]) & jnp.stack([True, double])
    first, corner = a[k, k], jnp.where(double, a[pair[1], k], 0)
    last, opposite = jnp.where(double, a[pair[1], pair[1]], 1), _mirrored(corner, hermitian)
    # Scaling keeps the determinant in range.
    scale = jnp.where(double, jnp.abs(corner), 1)
    adjugate = jnp.array([[last, -opposite], [-corner, first]]) / scale
    inverse = adjugate / (first * adjugate[0, 0] + corner * adjugate[0, 1])
    return pair, jnp.where(below, a[:, pair], 0), inverse


def _choose_pivot(a: Array, k: Array) -> tuple[Array, Array]:
    """The row to bring into the block, and whether the block has two columns."""
    index, size = jnp.arange(len(a)), jnp.abs(a.real) + jnp.abs(a.imag)
    column = jnp.where(index > k, size[:, k], 0)
    row, largest = column.argmax(), column.max()
    rival = jnp.where((index >= k) & (index != row), size[row], 0).max()
    moves = (size[k, k] < _ALPHA * largest) & (size[k, k] < _ALPHA * largest * (largest / rival))
    return jnp.where(moves, row, k), moves & (size[row, row] < _ALPHA * rival)


def _factor(hermitian: bool, a: Array) -> tuple[Array, ...]:
    index = jnp.arange(len(a))

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, a, pivots, info = state
        row, double = _choose_pivot(a, k)
        order = _exchange(len(a), k + double, row)
        a = jnp.where(index >= k, a[order][:, order], a)
        pair, columns, inverse = _block(a, k, double, hermitian)
        singular = ~double & ~(jnp.abs(a[k, k]) > 0)
        multipliers = jnp.where(singular, 0, exact_matmul(columns, inverse))
        a = a - exact_matmul(multipliers, _mirrored(columns, hermitian))
        stored = jnp.where(index == k, multipliers[:, :1], multipliers[:, 1:])
        a = jnp.where((index[:, None] > pair[1]) & (index >= k) & (index <= pair[1]), stored, a)
        pivots = pivots.at[pair].set(jnp.where(double, -row - 1, row + 1))
        return pair[1] + 1, a, pivots, jnp.where(singular & (info == 0), k + 1, info)

    diagonal = jnp.diag(jnp.diag(a).real if hermitian else jnp.diag(a))
    a = jnp.tril(a, -1) + _mirrored(jnp.tril(a, -1), hermitian) + diagonal
    start: tuple[Array, ...] = jnp.int64(0), a, index, jnp.int64(0)
    _, a, pivots, info = lax.while_loop(lambda state: state[0] < len(index), eliminate, start)
    return jnp.tril(a), pivots, info


def _solve(hermitian: bool, factors: Array, pivots: Array, b: Array) -> Array:
    size = len(factors)

    def down(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, b = state
        double = pivots[k] < 0
        pair, columns, inverse = _block(factors, k, double, hermitian)
        b = b[_exchange(size, pair[1], jnp.abs(pivots[k]) - 1)]
        b = b - exact_matmul(columns, b[pair])
        solved = exact_matmul(inverse, b[pair])
        return pair[1] + 1, b.at[pair[1]].set(solved[1]).at[k].set(solved[0])

    def up(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, b = state
        double = pivots[k] < 0
        pair, columns, _ = _block(factors, k - double, double, hermitian)
        b = b.at[pair].add(-exact_matmul(_mirrored(columns, hermitian), b))
        return pair[0] - 1, b[_exchange(size, k, jnp.abs(pivots[k]) - 1)]

    b = lax.while_loop(lambda state: state[0] < size, down, (jnp.int64(0), b))[1]
    return lax.while_loop(lambda state: state[0] >= 0, up, (jnp.int64(size - 1), b))[1]


@lowers(aten.linalg_ldl_factor_ex)
def ldl_factor(a: Array, *, hermitian: bool, check_errors: bool) -> Any:
    if not a.size:
        return a, 0, 0
    factor = jnp.vectorize(functools.partial(_factor, hermitian), signature="(n,n)->(n,n),(n),()")
    factors, pivots, info = factor(a)
    if check_errors:
        require(info == 0, RuntimeError, "got a singular matrix", at_call=True)
    return factors, pivots, info


@lowers(aten.linalg_ldl_solve)
def ldl_solve(factors: Array, pivots: Array, b: Array, *, hermitian: bool) -> Array:
    size = factors.shape[-1]
    require((pivots != 0) & (jnp.abs(pivots) <= size), RuntimeError, "got a pivot out of range")
    solve = jnp.vectorize(functools.partial(_solve, hermitian), signature="(n,n),(n),(n,k)->(n,k)")
    return solve(factors, pivots.astype(jnp.int64), b)
