"""Rules for gathers and scatters."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode as Mode

from torch_xlaplugin._lowering.dynamic.buckets import extent_of
from torch_xlaplugin._lowering.dynamic.interpreter import bound, rule
from torch_xlaplugin._lowering.dynamic.padded import NoRuleError, Padded, Padder, resized
from torch_xlaplugin._lowering.ir.sizes import settled, varies


def _paired(
    padder: Padder, x: Padded, index: Padded, dims: Sequence[int], index_dims: Sequence[int]
) -> Padded:
    for dim, index_dim in zip(dims, index_dims, strict=True):
        x = padder.laid_out(x, dim, index.axes[index_dim])
    return x


def _within(padder: Padder, index: Array, lasts: Sequence[Any], mode: Mode) -> Array:
    """Applies `mode` at the true ends of the axes. Dropped indices become negative."""
    index = index if index.dtype in (np.int32, np.int64) else index.astype(np.int64)
    if mode == Mode.PROMISE_IN_BOUNDS or not any(map(varies, lasts)):
        return index
    last = jnp.stack([padder.value(each, index.dtype) for each in lasts])
    return jnp.minimum(index, last) if mode == Mode.CLIP else jnp.where(index > last, -1, index)


@rule("gather")
def gather(padder: Padder, eqn: JaxprEqn, x: Padded, index: Padded) -> Padded:
    numbers, sizes = eqn.params["dimension_numbers"], list(map(settled, eqn.params["slice_sizes"]))
    x = _paired(
        padder, x, index, numbers.operand_batching_dims, numbers.start_indices_batching_dims
    )
    lasts = [x.shape[dim] - sizes[dim] for dim in numbers.start_index_map]
    axes = []
    for dim, size in enumerate(sizes):
        is_whole = size == x.shape[dim] and dim not in numbers.start_index_map
        if is_whole or dim in numbers.operand_batching_dims:
            axes.append(x.axes[dim] if is_whole else padder.bucket.compact(1))
            continue
        x = padder.compact(x, [dim])
        axes.append(padder.bucket.compact(size))
        if varies(size):  # XLA would move a slice that reaches past the end.
            room = x.array.shape[dim] + extent_of(axes[-1])
            x = x._replace(array=resized(x.array, dim, 0, room))
    # Indices in the padding may be anything, and XLA clamps them.
    array = bound(
        eqn,
        x.array,
        _within(padder, index.array, lasts, eqn.params["mode"]),
        slice_sizes=tuple(map(extent_of, axes)),
        unique_indices=False,
        indices_are_sorted=False,
    )
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    slices, batches = (a for dim, a in enumerate(axes) if dim not in dropped), iter(index.axes)
    picks = (slices if dim in numbers.offset_dims else batches for dim in range(array.ndim))
    return Padded(array, tuple(map(next, picks)))


@rule("scatter scatter-add scatter-mul scatter-min scatter-max scatter-sub")
def scatter(padder: Padder, eqn: JaxprEqn, x: Padded, index: Padded, updates: Padded) -> Padded:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    indexed, batching = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    x = _paired(padder, x, index, batching, numbers.scatter_indices_batching_dims)
    x = padder.compact(x, indexed)
    rows = [dim for dim in range(len(updates.axes)) if dim not in numbers.update_window_dims]
    updates = _paired(padder, updates, index, rows, range(len(rows)))
    dropped = *numbers.inserted_window_dims, *batching
    spanned = [dim for dim in range(len(x.axes)) if dim not in dropped]
    sizes: list[Any] = [1] * len(x.axes)
    for dim, own in zip(spanned, numbers.update_window_dims, strict=True):
        sizes[dim] = updates.shape[own]
        if sizes[dim] == x.shape[dim]:
            updates = padder.laid_out(updates, own, x.axes[dim])
        elif varies(sizes[dim]):
            raise NoRuleError("A scatter's window must be whole or of a fixed size.")
        else:
            x = padder.compact(x, [dim])
    places = _within(padder, index.array, [x.shape[dim] - sizes[dim] for dim in indexed], mode)
    if mode == Mode.CLIP:
        places = jnp.clip(places, 0, np.array([x.array.shape[dim] - 1 for dim in indexed]))
        if any(sizes[dim] != 1 for dim in indexed):
            raise NoRuleError("A scatter can clip only single elements.")
    if index.dynamic and not indexed:
        raise NoRuleError("A scatter with no index cannot drop its padding.")
    places = padder.masked(index._replace(array=places), fill=-1)
    how = {"mode": Mode.FILL_OR_DROP, "unique_indices": False, "indices_are_sorted": False}
    return Padded(bound(eqn, x.array, places, updates.array, **how), x.axes)
