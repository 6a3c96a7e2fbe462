"""Gathers and scatters. Every index is checked, since XLA would clamp or drop it silently."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, lowers
from torch_xlaplugin._lowering.ir.checks import checked_index
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops._common import axis_of, highest, is_inexact, lowest

_SAFE = "promise_in_bounds"
# For each of torch's reductions, how `put` combines values.
REDUCTIONS = {
    **{"sum": "add", "mean": "add", "prod": "multiply"},
    **{"amax": "max", "max": "max", "amin": "min", "min": "min"},
}


def take(x: Array, where: Any) -> Array:
    return x.at[where].get(mode=_SAFE, wrap_negative_indices=False)


def put(x: Array, where: Any, values: Any, how: str = "set") -> Array:
    if how == "set":
        return x.at[where].set(cast(values, x.dtype), mode=_SAFE, wrap_negative_indices=False)
    if x.dtype == jnp.bool:
        how = {"add": "max", "multiply": "min"}.get(how, how)
    wide = cast(x, widened(x.dtype))
    update = getattr(wide.at[where], how)
    return update(cast(values, wide.dtype), mode=_SAFE, wrap_negative_indices=False)


def _on_axis(x: Array, dim: int, index: Array, wrap: bool = False) -> tuple[Array, Any]:
    x, axis = jnp.atleast_1d(x), axis_of(x, dim)
    return x, (slice(None),) * axis + (checked_index(index.ravel(), x.shape[axis], wrap=wrap),)


def _pointwise(x: Array, dim: int, index: Array) -> tuple[Array, Any]:
    """The indices of `gather` and `scatter`: `index` along `dim`, its own position elsewhere."""
    x, axis, index = jnp.atleast_1d(x), axis_of(x, dim), jnp.atleast_1d(index)
    index = checked_index(index, x.shape[axis], error=RuntimeError)
    grid = (lax.broadcasted_iota(index.dtype, index.shape, d) for d in range(x.ndim))
    return x, tuple(index if d == axis else position for d, position in enumerate(grid))


@lowers(aten.embedding)
def embedding(weight: Array, index: Array, padding: int, by_count: bool, sparse: bool) -> Array:
    return take(weight, checked_index(index, weight.shape[0]))


@lowers(aten.embedding_dense_backward, promote="widen")
def embedding_backward(grad: Array, index: Array, rows: int, padding: int, by_count: bool) -> Array:
    # The forward pass has checked the indices.
    index, grad = index.ravel(), grad.reshape(index.size, grad.shape[-1])
    if by_count:
        grad = grad / jnp.zeros(rows, grad.dtype).at[index].add(1)[index][:, None]
    if padding >= 0:
        grad = jnp.where((index == padding)[:, None], 0, grad)
    return jnp.zeros((rows, grad.shape[-1]), grad.dtype).at[index].add(grad, mode="drop")


@lowers(aten.index_select)
def index_select(x: Array, dim: int, index: Array) -> Array:
    return take(*_on_axis(x, dim, index))


@lowers(aten.index_add)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Scalar) -> Array:
    return put(*_on_axis(x, dim, index), source * cast(alpha, x.dtype), "add")


@lowers(aten.index_copy)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return put(*_on_axis(x, dim, index), source)


@lowers(aten.index_fill)
def index_fill(x: Array, dim: int, index: Array, value: Scalar) -> Array:
    return put(*_on_axis(x, dim, index, wrap=True), value)


@lowers(aten.gather)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    return take(*_pointwise(x, dim, index))


def _cropped(source: Array, index: Array) -> Array:
    shape = jnp.atleast_1d(index).shape
    return lax.slice(source, [0] * source.ndim, shape) if jnp.ndim(source) else source


@lowers(aten.scatter)
def scatter(x: Array, dim: int, index: Array, source: Scalar, *, reduce: str = "set") -> Array:
    return put(*_pointwise(x, dim, index), _cropped(source, index), reduce) if index.size else x


@lowers(aten.scatter_add)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, reduce="add")


def neutral(how: str, dtype: Any) -> Any:
    """The value that changes nothing when `put` combines it in this way."""
    extreme = {"max": lowest, "min": highest}.get(how)
    return extreme(dtype) if extreme else int(how == "multiply")


def _reduce_at(x: Array, where: Any, source: Array, reduce: str, include_self: bool) -> Array:
    how = REDUCTIONS[reduce]
    if not include_self:
        x = put(x, where, neutral(how, x.dtype))
    total = put(x, where, source, how)
    if reduce != "mean":
        return total
    count = jnp.maximum(put(jnp.full(x.shape, int(include_self), jnp.int64), where, 1, "add"), 1)
    return total / count.astype(total.dtype) if is_inexact(total) else total // count


@lowers(aten.scatter_reduce)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    if not index.size:
        return x
    return _reduce_at(*_pointwise(x, dim, index), _cropped(source, index), reduce, include_self)


@lowers(aten.index_reduce)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    return _reduce_at(*_on_axis(x, dim, index), source, reduce, include_self)


@lowers(aten.take)
def take_flat(x: Array, index: Array) -> Array:
    return take(x.ravel(), checked_index(index, x.size, wrap=True))


@lowers(aten.put)
def put_flat(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    where = checked_index(index.ravel(), x.size, wrap=True)
    return put(x.ravel(), where, source.ravel(), "add" if accumulate else "set").reshape(x.shape)
