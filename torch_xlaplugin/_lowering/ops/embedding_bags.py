"""Reductions over bags of embedding rows, and clipping the norms of rows."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers
from torch_xlaplugin._lowering.ir.checks import BAD_INDEX, checked_index, require
from torch_xlaplugin._lowering.ops.indexing import embedding_backward

_SUM, _MEAN, _MAX = range(3)


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only, promote="widen")
def embedding_bag(
    table: Array,
    index: Array,
    offsets: Array,
    by_count: bool,
    mode: int,
    sparse: bool,
    gains: Array | None,
    closed: bool,
    padding: int,
) -> tuple[Any, ...]:
    bags, count = len(offsets) - closed, len(index)
    rises = (jnp.diff(offsets, append=count) >= 0) & (offsets[:1] == 0)
    require(rises, RuntimeError, f"needs offsets that rise from 0 to {count}")
    if not count or not bags:
        return 0, 0, 0, 0
    bag = jnp.zeros(count, jnp.int32).at[offsets[1:]].add(1, mode="drop").cumsum()
    rows = table[checked_index(index, len(table), error=BAD_INDEX)]
    rows = rows if gains is None else rows * gains[:, None]
    # Padding goes to a bag that does not exist.
    target = jnp.where(index == padding, bags, bag)
    sizes = jnp.zeros(bags, jnp.int32).at[target].add(1, mode="drop")
    zeros = jnp.zeros((bags, table.shape[1]), table.dtype)
    if mode != _MAX:
        total = zeros.at[target].add(rows, mode="drop")
        divisor = jnp.maximum(sizes, 1)[:, None].astype(table.dtype) if mode == _MEAN else 1
        return total / divisor, bag, sizes, 0
    best = (zeros - jnp.inf).at[target].max(rows, mode="drop")
    places = jnp.where((rows == best[bag]) | (rows != rows), jnp.arange(count)[:, None], count - 1)
    first = jnp.full(best.shape, count - 1).at[target].min(places, mode="drop")
    filled = sizes[:, None] > 0
    return jnp.where(filled, best, 0), bag, sizes, jnp.where(filled, index[first], 0)


@infers(aten._embedding_bag, aten._embedding_bag_forward_only)
def _(table: torch.Tensor, index: torch.Tensor, offsets: torch.Tensor, *options: Any) -> Any:
    _, mode, _, gains, closed, _ = options
    torch._check(table.ndim == 2 and index.ndim == offsets.ndim == 1 and table.is_floating_point())
    torch._check({index.dtype, offsets.dtype} <= {torch.int32, torch.int64})
    if gains is not None:
        torch._check(mode == _SUM and gains.shape == index.shape and gains.dtype == table.dtype)
    result = table.new_empty(len(offsets) - closed, table.shape[1])
    index = index.to(torch.promote_types(index.dtype, offsets.dtype))
    sizes = index.new_empty(len(result))
    return result, index, sizes, index.new_empty(result.shape) if mode == _MAX else sizes


@lowers(aten._embedding_bag_dense_backward, promote="widen")
def dense_backward(
    grad: Array,
    index: Array,
    bag: Array,
    sizes: Array,
    winners: Array,
    rows: int,
    by_count: bool,
    mode: int,
    gains: Array | None,
    padding: int,
) -> Array:
    zeros = jnp.zeros((rows, grad.shape[1]), grad.dtype)
    if not index.size or not grad.size:
        return zeros
    sizes = sizes[: len(grad), None]
    if mode == _MAX:
        return zeros.at[winners, jnp.arange(grad.shape[1])].add(jnp.where(sizes > 0, grad, 0))
    grad = grad / jnp.maximum(sizes, 1).astype(grad.dtype) if mode == _MEAN else grad
    terms = grad.at[bag].get(mode="fill", fill_value=0)
    terms = terms if gains is None else terms * gains[:, None]
    return embedding_backward(terms, index, rows, padding, by_count)


@lowers(aten._embedding_bag_backward, promote="widen")
def backward(
    grad: Array,
    index: Array,
    offsets: Array,
    bag: Array,
    sizes: Array,
    winners: Array,
    rows: int,
    by_count: bool,
    mode: int,
    sparse: bool,
    gains: Array | None,
    padding: int,
) -> Array:
    return dense_backward(grad, index, bag, sizes, winners, rows, by_count, mode, gains, padding)


@lowers(aten._embedding_bag_per_sample_weights_backward, promote="widen")
def gains_backward(
    grad: Array, table: Array, index: Array, offsets: Array, bag: Array, mode: int, padding: int
) -> Array:
    products = grad.at[bag].get(mode="fill", fill_value=0) * table[index]
    return jnp.where(index == padding, 0, products.sum(1))


@lowers(aten.embedding_renorm, promote="widen")
def renorm(table: Array, index: Array, limit: float, order: Any) -> Array:
    index = checked_index(index.ravel(), len(table), wrap=True)
    rows = table[index]
    norm = jnp.linalg.norm(rows, order, axis=1, keepdims=True)
    return table.at[index].set(jnp.where(norm > limit, rows * (limit / (norm + 1e-7)), rows))


@infers(aten.embedding_renorm)
def _(table: torch.Tensor, index: torch.Tensor, *rest: Any) -> Any:
    torch._check(table.ndim == 2 and index.dtype in (torch.int32, torch.int64))
    return torch.empty_like(table)
