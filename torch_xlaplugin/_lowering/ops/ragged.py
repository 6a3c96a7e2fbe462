"""Rows of unequal length: the offsets of jagged tensors and of compressed sparse ones."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, infers, lowers
from torch_xlaplugin._lowering.ir.specs import NotLowerable, cast


def _owners(offsets: Array, count: int) -> Array:
    """The row that each of `count` elements belongs to."""
    return jnp.zeros(count, offsets.dtype).at[offsets[1:]].add(1, mode="drop").cumsum()


def _where(is_own: Array, x: Array, other: Any) -> Array:
    mask = jnp.expand_dims(is_own, range(is_own.ndim, x.ndim))
    return jnp.where(mask, x, cast(other, x.dtype))


@lowers(aten._jagged_to_padded_dense_forward, probe=False)
def padded(values: Array, offsets: list[Array], lengths: list[int], padding: Scalar) -> Any:
    if len(offsets) != 1:
        raise NotLowerable
    places = offsets[0][:-1, None] + jnp.arange(lengths[0])
    if not len(values):
        return padding
    return _where(places < offsets[0][1:, None], values.at[places].get(mode="clip"), padding)


@infers(aten._jagged_to_padded_dense_forward)
def _(values: torch.Tensor, offsets: list[torch.Tensor], lengths: list[int], padding: Any) -> Any:
    return values.new_empty(len(offsets[0]) - 1, *lengths, *values.shape[1:])


@lowers(aten._padded_dense_to_jagged_forward, probe=False)
def jagged(dense: Array, offsets: list[Array], total: int | None) -> Any:
    if len(offsets) != 1 or total is None:
        raise NotLowerable
    if not dense.size:
        return 0
    row = jnp.minimum(_owners(offsets[0], total), len(dense) - 1)
    place = jnp.arange(total) - offsets[0][row]
    return _where(place < dense.shape[1], dense.at[row, place].get(mode="clip"), 0)


@infers(aten._padded_dense_to_jagged_forward)
def _(dense: torch.Tensor, offsets: list[torch.Tensor], total: int | None) -> Any:
    if total is None:
        raise NotImplementedError  # The shape depends on the values of the offsets.
    return dense.new_empty(total, *dense.shape[len(offsets) + 1 :])


@lowers(aten._convert_indices_from_csr_to_coo.default, probe=False)
def uncompressed(offsets: Array, columns: Array, *, out_int32: bool, transpose: bool) -> Array:
    if offsets.ndim != 1:
        raise NotLowerable
    rows = _owners(offsets, len(columns))
    return jnp.stack([columns, rows] if transpose else [rows, columns])


@lowers(aten._convert_indices_from_coo_to_csr.default, probe=False)
def compressed(rows: Array, size: int, *, out_int32: bool) -> Array:
    return jnp.zeros(size + 1, rows.dtype).at[rows.ravel() + 1].add(1, mode="drop").cumsum()
