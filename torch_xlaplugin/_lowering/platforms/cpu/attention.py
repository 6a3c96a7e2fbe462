"""Attention on the CPU, by ATen's flash kernel or our own for short sequences."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base import processor, threads
from torch_xlaplugin._lowering.ops.attention import Attention, attend, attend_backward
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.registry import aten
from torch_xlaplugin._lowering.selection import replaces
from torch_xlaplugin._lowering.specs import cast, widened

# With fewer scores than this, XLA's fused loops cost less than a call into ATen.
_MIN_SCORES_FOR_ATEN = 1 << 17

# Projections leave the heads inside the positions, and ATen's kernel takes any strides.
_HEADS_INSIDE = (0, 2, 1, 3)

# Past these sizes ATen's kernel is faster than ours.
_MAX_SHORT_CAUSAL_KEYS = 1024
_MAX_SHORT_KEY_NUMBERS = 1 << 14
_SHORT_BLOCK = 16

_OWN = torch.ops.xlaplugin


def _is_large(q: Array, k: Array, mask: Sequence[Array], how: Attention) -> bool:
    scores = math.prod(q.shape[:3]) * k.shape[2] if q.dtype.itemsize > 1 else 0
    has_every_key = not mask or mask[0].shape[-1] == k.shape[2]
    return scores >= _MIN_SCORES_FOR_ATEN and has_every_key and not how.dropout


def _is_short(q: Array, k: Array, mask: Sequence[Array], how: Attention) -> bool:
    """Whether csrc/kernels/short_attention.cpp takes it."""
    (queries, features), keys = q.shape[2:], k.shape[2]
    fits = widened(q.dtype) == jnp.float32 and features % _SHORT_BLOCK == 0 and not mask
    if how.causal:
        fits &= queries == keys and how.scale > 0  # ATen scales its mask as well.
        pays = keys <= _MAX_SHORT_CAUSAL_KEYS
    else:
        pays = keys * features <= _MAX_SHORT_KEY_NUMBERS
    pays &= queries >= _SHORT_BLOCK and _is_large(q, k, mask, how)
    return fits and pays and processor.stops_at_avx2()


def _call(
    op: Any, operands: Sequence[Array], results: list[Any], mask: Sequence[Array], how: Attention
) -> list[Array]:
    """Threads share out the batch, or the heads if there are more of those."""
    key = operands[2]
    split = 0 if key.shape[0] >= min(threads.count(), key.shape[1]) else 1
    # Grouped queries would be cut at other places than their keys.
    slices = key.shape[split] if split == 0 or operands[0].shape[1] == key.shape[1] else 1

    def stored(make: Any, x: Any) -> kernels.Stored:
        return make(x, split, _HEADS_INSIDE if len(x.shape) == 4 else None)

    additive = None
    if mask:
        full = cast(mask[0], widened(key.dtype))
        additive = kernels.Stored(full, split if full.shape[split] > 1 else None)
    arguments = [stored(kernels.operand, x) for x in operands]
    wanted = {i: stored(kernels.result, like) for i, like in enumerate(results)}
    return kernels.call_aten(op, [*arguments, 0.0, how.causal, additive, how.scale], wanted, slices)


def _register(name: str, suits: Any, forward_op: Any, backward_op: Any) -> None:
    """`backward_op` takes the dtype that the kernel computes in."""

    @replaces(attend, "cpu", name, when=lambda *x, how: suits(*x[:2], x[4:], how))
    def forward(*operands: Array, how: Attention) -> list[Array]:
        q = operands[0]
        results = [q, ShapeDtypeStruct(q.shape[:3], q.dtype)]
        y, log_total = _call(forward_op, operands[:3], results, operands[4:], how)
        return [cast(y, q.dtype), log_total]

    @replaces(attend_backward, "cpu", name, when=lambda *x, how: suits(*x[1:3], x[7:], how))
    def backward(*operands: Array, how: Attention) -> list[Array]:
        dtype = operands[1].dtype
        op = backward_op(widened(dtype))
        gradients = _call(op, operands[:6], list(operands[1:4]), operands[7:], how)
        return [cast(gradient, dtype) for gradient in gradients]


def _flash_backward(dtype: Any) -> Any:
    if dtype == jnp.float32:
        return _OWN.skipping_attention_backward.default
    return aten._scaled_dot_product_flash_attention_for_cpu_backward.default


_register(
    "short_attention",
    _is_short,
    _OWN.short_attention.default,
    lambda _: _OWN.short_attention_backward.default,
)
_register(
    "aten_attention",
    _is_large,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    _flash_backward,
)
