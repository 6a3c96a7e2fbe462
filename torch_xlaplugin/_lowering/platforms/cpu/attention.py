"""Attention on the CPU, by ATen's flash kernel, or over few keys or with dropout by our own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops.attention import Attention, attend, attend_backward
from torch_xlaplugin._lowering.ops.random import row_seeds
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

# With fewer scores than this, XLA's fused loops cost less than a call into ATen.
_MIN_SCORES_FOR_ATEN = 1 << 17
_MIN_SCORES_FOR_OUR_OWN = 1 << 12
_MAX_KEYS, _MIN_QUERIES = 1024, 8  # As in csrc/cpu/short_attention.cpp.

# Projections store (batch, positions, heads, features), and ATen's kernel takes any strides.
_HEADS_INSIDE = (0, 2, 1, 3)


def _is_large(q: Array, k: Array, mask: Sequence[Array], how: Attention) -> bool:
    scores = math.prod(q.shape[:3]) * k.shape[2] if q.dtype.itemsize > 1 else 0
    has_every_key = not mask or mask[0].shape[-1] == k.shape[2]
    if how.dropout or how.learns_mask:
        return scores >= _MIN_SCORES_FOR_OUR_OWN and has_every_key and q.dtype.itemsize <= 4
    is_short = k.shape[2] <= _MAX_KEYS and q.shape[2] >= _MIN_QUERIES and q.dtype.itemsize <= 4
    least = _MIN_SCORES_FOR_OUR_OWN if is_short else _MIN_SCORES_FOR_ATEN
    return scores >= least and has_every_key


def _call(
    op: Any,
    operands: Sequence[Array],
    results: list[Any],
    rest: Sequence[Array],
    how: Attention,
    *options: bool,
) -> list[Array]:
    """Threads share out the batch, or the heads if there are more of those."""
    query, key, (seed, *mask) = operands[0], operands[2], rest
    split = 0 if key.shape[0] >= min(threads.count(), key.shape[1]) else 1
    # With grouped queries, the query and key heads would be split at different points.
    slices = key.shape[split] if split == 0 or query.shape[1] == key.shape[1] else 1

    def stored(make: Any, x: Any) -> kernels.Stored:
        return make(x, split, _HEADS_INSIDE if len(x.shape) == 4 else None)

    additive = seeds = None
    if mask:
        full = cast(mask[0], widened(key.dtype))
        additive = kernels.Stored(full, split if full.shape[split] > 1 else None)
    scores = ShapeDtypeStruct((*query.shape[:3], key.shape[2]), key.dtype)
    if how.dropout:
        seeds = kernels.Stored(row_seeds(seed, scores.shape), split)
    arguments = [stored(kernels.operand, x) for x in operands]
    wanted = [stored(kernels.result, like) for like in results]
    wanted += [kernels.result(scores, split)] * how.learns_mask
    settings = additive, seeds, float(how.dropout), how.scale, how.causal, *options
    return kernels.call_aten(op, [*arguments, *settings], dict(enumerate(wanted)), slices)


@replaces(attend, "cpu", "aten_attention", when=lambda *x, how: _is_large(x[0], x[1], x[4:], how))
def _forward(*operands: Array, how: Attention) -> list[Array]:
    q, op = operands[0], torch.ops.xlaplugin.short_attention.default
    results = [q, ShapeDtypeStruct(q.shape[:3], q.dtype)]
    y, log_total = _call(op, operands[:3], results, operands[3:], how)
    return [cast(y, q.dtype), log_total]


@replaces(
    attend_backward, "cpu", "aten_attention", when=lambda *x, how: _is_large(x[1], x[2], x[7:], how)
)
def _backward(*operands: Array, how: Attention) -> list[Array]:
    dtype, op = operands[1].dtype, torch.ops.xlaplugin.skipping_attention_backward.default
    gradients = _call(op, operands[:6], list(operands[1:4]), operands[6:], how, how.learns_mask)
    return [*(cast(gradient, dtype) for gradient in gradients[:3]), *gradients[3:]]
