"""Reductions over consecutive segments of one dimension."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, lowers
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ir.specs import NotLowerable
from torch_xlaplugin._lowering.ops.indexing import REDUCTIONS, neutral, put, take


class _Segments:
    """Maps elements to segments. An extra last segment collects the elements that are in none."""

    def __init__(self, x: Array, lengths: Any, offsets: Any, axis: int) -> None:
        bounds = lengths if offsets is None else offsets
        if bounds is None or bounds.dtype not in (jnp.int32, jnp.int64):
            raise NotLowerable
        axis %= x.ndim
        if not jnp.issubdtype(x.dtype, jnp.floating) or bounds.shape[:-1] != x.shape[:axis]:
            raise NotLowerable
        if offsets is None:
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        count = offsets.shape[-1] - 1
        outer = jnp.indices((*x.shape[:axis], 1), sparse=True)[:-1]
        marks = jnp.zeros(x.shape[: axis + 1], jnp.int32).at[*outer, offsets].add(1, mode="drop")
        segment = marks.cumsum(-1) - 1
        self.where = (*outer, jnp.where(segment < 0, count, segment))
        self.shape = (*x.shape[:axis], count + 1, *x.shape[axis + 1 :])
        self.real = (slice(None),) * axis + (slice(count),)
        self.lengths = jnp.expand_dims(jnp.diff(offsets), range(axis + 1, x.ndim))

    def reduce(self, x: Array, how: str, initial: Any) -> Array:
        return put(jnp.full(self.shape, initial, x.dtype), self.where, x, how)[self.real]

    def spread(self, values: Array) -> Array:
        return take(jnp.zeros(self.shape, values.dtype).at[self.real].set(values), self.where)


@lowers(aten.segment_reduce, promote="widen", probe=False)
def segment_reduce(
    x: Array,
    reduce: str,
    *,
    lengths: Array | None,
    indices: Array | None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Scalar | None,
) -> Array:
    if indices is not None or reduce not in REDUCTIONS:
        raise NotLowerable
    segments = _Segments(x, lengths, offsets, axis)
    if offsets is None and lengths is not None and not unsafe:
        holds = (lengths >= 0).all() & (lengths.sum(-1) == x.shape[axis]).all()
        message = f"got lengths that are negative or do not sum to {x.shape[axis]}"
        require(holds, RuntimeError, message)
    how = REDUCTIONS[reduce]
    result = segments.reduce(x, how, neutral(how, x.dtype) if initial is None else initial)
    if reduce != "mean":
        return result
    return result / (segments.lengths if initial is None else jnp.maximum(segments.lengths, 1))


@lowers(aten._segment_reduce_backward, promote="widen", probe=False)
def segment_reduce_backward(
    grad: Array,
    result: Array,
    x: Array,
    reduce: str,
    *,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Scalar | None,
) -> Array:
    segments = _Segments(x, lengths, offsets, axis)
    how = REDUCTIONS[reduce]
    if how == "add":
        grad = grad / jnp.maximum(segments.lengths, 1) if reduce == "mean" else grad
        return segments.spread(grad)
    if how == "multiply":
        # The product of the others, which division cannot give for a zero or a NaN.
        odd = (x == 0) | jnp.isnan(x)
        rest = segments.reduce(jnp.where(odd, 1, x), how, 1 if initial is None else initial)
        zeros, nans = (
            segments.spread(segments.reduce(flags.astype(jnp.int32), "add", 0)) > flags
            for flags in (x == 0, jnp.isnan(x))
        )
        others = segments.spread(grad * rest) / jnp.where(odd, 1, x)
        return others * jnp.where(nans, jnp.nan, jnp.where(zeros, 0, 1))
    hit = jnp.isnan(x) | (x == segments.spread(result))
    ties = jnp.maximum(segments.reduce(hit.astype(x.dtype), "add", 0), 1)
    # Eager shares a gradient among ties only if it is positive.
    return jnp.where(hit, segments.spread(jnp.where(grad > 0, grad / ties, grad)), 0)
