"""`x[indices]` and `x[indices] = values`, with integer tensors and bool masks."""

import math
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, lowers, rewrites
from torch_xlaplugin._lowering.ir.checks import checked_index, require
from torch_xlaplugin._lowering.ir.specs import NotLowerable, Operand, cast
from torch_xlaplugin._lowering.ops._common import counting_dtype
from torch_xlaplugin._lowering.ops.indexing import put, take

_MASKS = (torch.bool, torch.uint8)


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool, jnp.uint8)


def _advanced(x: Array, indices: list[Array | None]) -> tuple[Any, ...]:
    given = [index for index in indices if index is not None]
    if not given or len(indices) > x.ndim:
        raise NotLowerable
    if any(index.dtype not in (jnp.int32, jnp.int64) for index in given):
        raise NotLowerable
    # Eager looks only at the indices that it uses, and an empty one leaves none.
    shape = jnp.broadcast_shapes(*(index.shape for index in given))
    if 0 in shape:
        indices = [index if index is None else jnp.zeros(shape, jnp.int32) for index in indices]
    return tuple(
        slice(None) if index is None else checked_index(index, size, wrap=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


def _in_order(mask: Array, source: Array, axis: int = 0) -> Array:
    """For each element of a flat mask, the slice of `source` that it gets if it is set."""
    if not source.shape[axis]:
        return jnp.zeros_like(source, shape=(*source.shape[:axis], 1, *source.shape[axis + 1 :]))
    rank = jnp.cumsum(mask, dtype=counting_dtype(mask.size)) - 1
    return take(source, (slice(None),) * axis + (jnp.clip(rank, 0, source.shape[axis] - 1),))


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """The result has the shape of `x` however many are set, so the mask stays on the device."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    flat = x.reshape(*before, mask.size, *after)
    if not mask.ndim or x.shape[axis:][: mask.ndim] != mask.shape or values.ndim > flat.ndim:
        raise NotLowerable
    mask = mask.ravel() != 0
    values = jnp.expand_dims(values, range(flat.ndim - values.ndim))
    if (count := values.shape[axis]) != 1:
        message = f"got {count} values for a mask that selects another number (shape mismatch)"
        require(mask.sum() == count, RuntimeError, message)
        values = _in_order(mask, values, axis)
    values = jnp.broadcast_to(values, flat.shape)
    mask = mask.reshape(-1, *[1] * len(after))
    return jnp.where(mask, flat + values if accumulate else values, flat).reshape(x.shape)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Array, indices: list[Array | None]) -> Array:
    return take(x, _advanced(x, indices))


@lowers(aten.index_put, aten._unsafe_index_put, aten._index_put_impl, probe=False)
def index_put(
    x: Array, indices: list[Array | None], values: Array, accumulate: bool, unsafe: bool = False
) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    by_mask = len(given) == 1 and _is_mask(given[0][1])
    # Eager treats one value under a mask as `masked_fill`, which converts it.
    is_fill = by_mask and values.size == 1 and not accumulate and not jnp.iscomplexobj(values)
    if values.dtype != x.dtype and not is_fill:
        raise NotLowerable
    if by_mask:
        return _put_by_mask(x, *given[0], cast(values, x.dtype), accumulate)
    return put(x, _advanced(x, indices), values, "add" if accumulate else "set")


@lowers(aten.masked_scatter)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    message = f"got {source.size} elements for a mask that selects more"
    require(mask.sum() <= source.size, RuntimeError, message)
    mask = mask.ravel()
    return jnp.where(mask, _in_order(mask, source.ravel()), x.ravel()).reshape(x.shape)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Array, mask: Array, shape: list[int]) -> Array:
    grad, mask = (array.ravel() for array in jnp.broadcast_arrays(grad, mask))
    size = math.prod(shape)
    rank = jnp.cumsum(mask, dtype=counting_dtype(max(size, mask.size))) - 1
    gathered = jnp.zeros(size, grad.dtype).at[jnp.where(mask, rank, size)].set(grad, mode="drop")
    return gathered.reshape(shape)


def _is_on_host(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


def _has_mask_or_host_index(x: Any, indices: list[Any]) -> bool:
    has_mask = any(getattr(item, "dtype", None) in _MASKS for item in indices)
    return isinstance(x, Operand) and (has_mask or any(map(_is_on_host, indices)))


def _is_lone_mask(indices: list[Any]) -> bool:
    given = [item for item in indices if item is not None]
    is_tensor = len(given) == 1 and isinstance(given[0], Operand | torch.Tensor)
    return is_tensor and given[0].dtype in _MASKS and len(given[0].shape) > 0


def _needs_other_indices(x: Any, indices: list[Any], *rest: Any) -> bool:
    lowerable = _is_lone_mask(indices) and not any(map(_is_on_host, indices))
    return _has_mask_or_host_index(x, indices) and not lowerable


def _as_positions(x: torch.Tensor, indices: list[Any]) -> list[torch.Tensor | None]:
    """Integer indices on the device. A mask that is on the device costs one read."""
    positions: list[torch.Tensor | None] = []
    for item in indices:
        if item is None or item.dtype not in _MASKS:
            positions.append(item if item is None else item.to(x.device))
            continue
        if item.shape != x.shape[len(positions) :][: item.ndim]:
            raise IndexError(
                f"The shape of the mask {list(item.shape)} at index {len(positions)} does not "
                f"match the shape of the indexed tensor {list(x.shape)}"
            )
        positions += item.nonzero().to(x.device).unbind(1)
    return positions


@rewrites(aten.index.Tensor, when=_has_mask_or_host_index)
def index_by_positions(x: torch.Tensor, indices: list[Any]) -> torch.Tensor:
    return aten.index.Tensor(x, _as_positions(x, indices))


@rewrites(aten.index_put, aten._index_put_impl, when=_needs_other_indices)
def put_by_positions(
    x: torch.Tensor,
    indices: list[Any],
    values: torch.Tensor,
    accumulate: bool,
    unsafe: bool = False,
) -> torch.Tensor:
    if _is_lone_mask(indices):
        indices = [item if item is None else item.to(x.device) for item in indices]
    else:
        indices = _as_positions(x, indices)
    return aten.index_put.default(x, indices, values, accumulate)
