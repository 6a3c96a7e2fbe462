"""Scaled dot-product attention as one operator, so that no platform has to keep its scores."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlaplugin._lowering import tiled_attention as tiled
from torch_xlaplugin._lowering.frontend.registry import Precision, aten, infers, lowers
from torch_xlaplugin._lowering.ir.specs import NotLowerable, cast
from torch_xlaplugin._lowering.ops._common import summed
from torch_xlaplugin._lowering.ops.random import survivors
from torch_xlaplugin._lowering.selection import replaceable_by_heads


class Attention(NamedTuple):
    """The static settings of attention on (batch, heads, positions, features)."""

    causal: bool
    scale: float
    dropout: float
    precision: lax.Precision
    # Whether the keys are stored as a cache's are: head by head, and not position by position.
    is_cached: bool = False
    learns_mask: bool = False  # Whether backward also gives the gradient of the scores.


class _Rules(tiled.Rules):
    def __init__(self, how: Attention, q: Array, k: Array, seed: Array, *mask: Array) -> None:
        super().__init__(how.scale, how.precision)
        self._how, self._shape, self._seed, self._mask = how, (*q.shape[:3], k.shape[2]), seed, mask

    def shown(self, rows: np.ndarray, columns: np.ndarray) -> Any:
        if not self._mask:
            return (columns[:-1] < rows[1:, None]) | (not self._how.causal)
        seen = (self._mask[0] != -jnp.inf).any((0, 1))
        return tiled.any_between(tiled.any_between(seen, rows, 0), columns, 1)

    def changed(self, scores: Array, tile: tiled.Tile) -> tuple[Array, list[Array]]:
        rows, columns = tile
        if self._how.causal:
            return jnp.where(columns.positions <= rows.positions[:, None], scores, -jnp.inf), []
        if self._mask:
            scores += cast(columns.of(rows.of(self._mask[0]), 3), scores.dtype)
        return scores, []

    def changed_back(
        self, scores: Array, grad: Array, tile: tiled.Tile
    ) -> tuple[Array, list[Array]]:
        return grad, [grad] * self._how.learns_mask

    def dropped(self, weights: Array, tile: tiled.Tile) -> Array:
        if not (p := self._how.dropout):
            return weights
        part = *map(jnp.arange, self._shape[:2]), *(span.positions for span in tile)
        return jnp.where(survivors(self._seed, p, self._shape, part), weights * (1 / (1 - p)), 0)


def _heads(*operands: Array, how: Attention) -> tuple[int, ...] | None:
    """The batch and heads of the third operand, a key or value. Dropout's mask cannot be split."""
    return None if how.dropout else operands[2].shape[:2]


@replaceable_by_heads(_heads)
def attend(q: Array, k: Array, v: Array, *rest: Array, how: Attention) -> list[Array]:
    """`rest` is dropout's seed, and then any mask."""
    return list(tiled.forward(_Rules(how, q, k, *rest), q, k, v)[:2])


@replaceable_by_heads(_heads)
def attend_backward(*operands: Array, how: Attention) -> list[Array]:
    """Takes the gradient, `q`, `k`, `v`, both results of `attend`, and then its `rest`."""
    grad, q, k, v, y, logs, seed, *mask = operands
    # Eager decomposes these calls, and so is exact where a huge mask swamps a saved logarithm.
    is_exact = how.learns_mask or (how.dropout and mask and not tiled.tile_sides(q, k))
    rules = _Rules(how, q, k, seed, *mask)
    gradients, of_scores = tiled.backward(rules, grad, q, k, v, y, None if is_exact else logs)
    return gradients + of_scores


def _masks(mask: Array | None) -> list[Array]:
    return [] if mask is None else [mask.reshape((1,) * (4 - mask.ndim) + mask.shape)]


def _settings(q: Array, dropout: float, causal: bool, scale: float | None, precision: Any) -> Any:
    if not 0 <= dropout < 1:
        raise NotLowerable  # csrc/ops/attention.cpp never sends such a probability.
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return Attention(causal, scale, dropout, precision.matmul)


def _seeded(how: Attention, seed: Array, *operands: Array) -> tuple[Array, ...]:
    if not how.dropout:
        return jnp.zeros((), jnp.int64), *operands  # A seed that is left unread is never drawn.
    # Otherwise XLA would make all the layers' masks at once, and keep them and the scores.
    return lax.optimization_barrier((seed, *operands))


# torch has this operator for out-of-tree backends. Its CPU kernel only raises, so is not probed.
@lowers(aten._scaled_dot_product_fused_attention_overrideable, probe=False)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    debug: bool,
    *,
    scale: float | None,
    precision: Precision,
    seed: Array,
    given: dict[str, Any],
) -> list[Any]:
    how = _settings(q, dropout, causal, scale, precision)
    strides = given["k"].strides
    how = how._replace(is_cached=bool(q.shape[2] < k.shape[2] and strides[1] > strides[2]))
    seed, q = _seeded(how, seed, q)
    y, log_total = attend(q, k, v, seed, *_masks(mask), how=how)
    # Backward draws the mask again from the seed. The Philox offset after it is unused.
    return [y, log_total, None, None, q.shape[2], k.shape[2], seed, 0, None]


@lowers(aten._scaled_dot_product_fused_attention_overrideable_backward, probe=False)
def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    wanted: list[bool],
    y: Array,
    log_total: Array,
    query_offsets: None,
    key_offsets: None,
    queries: int,
    keys: int,
    dropout: float,
    causal: bool,
    seed: Array,
    offset: Array,
    *,
    scale: float | None,
    precision: Precision,
) -> list[Any]:
    how = _settings(q, dropout, causal, scale, precision)._replace(learns_mask=wanted[3])
    seed, grad, q = _seeded(how, seed, grad, q)
    gradients = attend_backward(grad, q, k, v, y, log_total, seed, *_masks(mask), how=how)
    if mask is None or not how.learns_mask:
        return [*gradients, None]
    axes = [axis for axis, size in enumerate(_masks(mask)[0].shape) if size == 1]
    return [*gradients[:3], summed(gradients[3], axes=axes).reshape(mask.shape)]


@infers(aten._scaled_dot_product_fused_attention_overrideable)
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *rest: Any, scale: Any) -> Any:
    scores = (*q.shape[:3], k.shape[2])
    torch._check(mask is None or torch.broadcast_shapes(mask.shape, scores) == scores)
    log_total = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    seed = q.new_empty((), dtype=torch.int64)
    return torch.empty_like(q), log_total, None, None, q.shape[2], k.shape[2], seed, seed, None


@infers(aten._scaled_dot_product_fused_attention_overrideable_backward)
def _(grad: torch.Tensor, *operands: Any, scale: Any) -> Any:
    *inputs, mask, wanted = operands[:5]
    return *map(torch.empty_like, inputs), mask.new_empty(mask.shape) if wanted[3] else None
