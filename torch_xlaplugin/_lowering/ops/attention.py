"""Scaled dot-product attention as one operator, so that no platform has to keep its scores."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._base import processor, threads
from torch_xlaplugin._lowering import native
from torch_xlaplugin._lowering.ops import _cudnn_attention
from torch_xlaplugin._lowering.ops.random import survivors
from torch_xlaplugin._lowering.registry import Precision, aten, infers, lowers
from torch_xlaplugin._lowering.specs import NotLowerable, cast, widened

# With fewer scores than this, XLA's fused loops cost less than a call into ATen.
_MIN_SCORES_FOR_ATEN = 1 << 17

# Projections leave the heads inside the positions, and ATen's kernel takes any strides.
_HEADS_INSIDE = (0, 2, 1, 3)

# Past these sizes ATen's kernel is faster than ours.
_MAX_SHORT_CAUSAL_KEYS = 1024
_MAX_SHORT_KEY_NUMBERS = 1 << 14
_SHORT_BLOCK = 16

_OWN = torch.ops.xlaplugin


class Attention(NamedTuple):
    """Each form takes (batch, heads, positions, features) arrays, a seed, and maybe a mask."""

    causal: bool
    scale: float
    dropout: float
    precision: lax.Precision

    def _product(self, pattern: str, a: Array, b: Array) -> Array:
        sum_dtype = widened(b.dtype)
        return jnp.einsum(
            pattern, cast(a, b.dtype), b, precision=self.precision, preferred_element_type=sum_dtype
        )

    def _scores(self, q: Array, k: Array, mask: tuple[Array, ...]) -> Array:
        scores = self._product("bhtd,bhsd->bhts", q, _repeated(k, q)) * self.scale
        if self.causal:
            return jnp.where(jnp.tri(q.shape[2], k.shape[2], dtype=bool), scores, -jnp.inf)
        return scores + cast(mask[0], scores.dtype) if mask else scores

    def _dropped(self, x: Array, seed: Array) -> Array:
        if not self.dropout:
            return x
        return jnp.where(survivors(seed, self.dropout, x.shape), x * (1 / (1 - self.dropout)), 0)

    def forward(self, q: Array, k: Array, v: Array, seed: Array, *mask: Array) -> list[Array]:
        scores = self._scores(q, k, mask)
        top = scores.max(-1, keepdims=True)
        # A query that may see no key gives zeros.
        top = jnp.where(top == -jnp.inf, 0, top)
        weights = lax.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        total = jnp.where(total == 0, 1, total)
        mixed = self._product("bhts,bhsd->bhtd", self._dropped(weights, seed), _repeated(v, q))
        return [cast(mixed / total, q.dtype), (top + lax.log(total))[..., 0]]

    def backward(
        self, grad: Array, q: Array, k: Array, v: Array, y: Array, log_total: Array, *rest: Array
    ) -> list[Array]:
        seed, mask = rest[0], rest[1:]
        weights = lax.exp(self._scores(q, k, mask) - log_total[..., None])
        of_weights = self._dropped(self._product("bhtd,bhsd->bhts", grad, _repeated(v, q)), seed)
        mean = (cast(grad, weights.dtype) * cast(y, weights.dtype)).sum(-1, keepdims=True)
        of_scores = weights * (of_weights - mean) * self.scale

        def per_key(left: Array, right: Array) -> Array:
            each = self._product("bhts,bhtd->bhsd", left, right)
            return each.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2)

        of_query = self._product("bhts,bhsd->bhtd", of_scores, _repeated(k, q))
        of_value = per_key(self._dropped(weights, seed), grad)
        return [cast(g, q.dtype) for g in (of_query, per_key(of_scores, q), of_value)]

    def _is_short(self, q: Array, k: Array, mask: Any) -> bool:
        """Whether csrc/kernels/short_attention.cpp takes it."""
        (queries, features), keys = q.shape[2:], k.shape[2]
        fits = widened(q.dtype) == jnp.float32 and features % _SHORT_BLOCK == 0 and not mask
        if self.causal:
            fits &= queries == keys and self.scale > 0  # ATen scales its mask as well.
            pays = keys <= _MAX_SHORT_CAUSAL_KEYS
        else:
            pays = keys * features <= _MAX_SHORT_KEY_NUMBERS
        return fits and pays and queries >= _SHORT_BLOCK and processor.stops_at_avx2()

    def _call_aten(self, op: Any, operands: list[Array], results: list[Any], mask: Any) -> Any:
        """Threads share out the batch, or the heads if there are more of those."""
        key = operands[2]
        split = 0 if key.shape[0] >= min(threads.count(), key.shape[1]) else 1
        # Grouped queries would be cut at other places than their keys.
        slices = key.shape[split] if split == 0 or operands[0].shape[1] == key.shape[1] else 1

        def stored(make: Any, x: Any) -> native.Stored:
            return make(x, split, _HEADS_INSIDE if len(x.shape) == 4 else None)

        additive = None
        if mask:
            full = _as_rank_4(cast(mask[0], widened(key.dtype)))
            additive = native.Stored(full, split if full.shape[split] > 1 else None)
        arguments = [stored(native.operand, x) for x in operands]
        wanted = {i: stored(native.result, like) for i, like in enumerate(results)}
        return native.call_aten(
            op, [*arguments, 0.0, self.causal, additive, self.scale], wanted, slices
        )

    def aten_forward(self, q: Array, k: Array, v: Array, seed: Array, *mask: Array) -> list[Array]:
        op = aten._scaled_dot_product_flash_attention_for_cpu.default
        if self._is_short(q, k, mask):
            op = _OWN.short_attention.default
        y, log_total = self._call_aten(
            op, [q, k, v], [q, ShapeDtypeStruct(q.shape[:3], q.dtype)], mask
        )
        return [cast(y, q.dtype), log_total]

    def aten_backward(
        self, grad: Array, q: Array, k: Array, v: Array, y: Array, log_total: Array, *rest: Array
    ) -> list[Array]:
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        if self._is_short(q, k, rest[1:]):
            op = _OWN.short_attention_backward.default
        elif widened(q.dtype) == jnp.float32:
            op = _OWN.skipping_attention_backward.default
        gradients = self._call_aten(op, [grad, q, k, v, y, log_total], [q, k, v], rest[1:])
        return [cast(gradient, q.dtype) for gradient in gradients]


def _repeated(x: Array, q: Array) -> Array:
    """Keys or values, with a head for each head of the query."""
    return x if x.shape[1] == q.shape[1] else jnp.repeat(x, q.shape[1] // x.shape[1], 1)


def _as_rank_4(mask: Array) -> Array:
    return mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


def _attend(
    direction: str, operands: list[Array], q: Array, k: Array, mask: Array | None, how: Attention
) -> list[Array]:
    scores = math.prod(q.shape[:3]) * k.shape[2] if q.dtype.itemsize > 1 else 0
    for_aten = scores >= _MIN_SCORES_FOR_ATEN and (mask is None or mask.shape[-1:] == k.shape[2:3])
    fused = _cudnn_attention.Fused(how.causal, how.scale, how.dropout)
    return native.by_platform(
        operands if mask is None else [*operands, _as_rank_4(mask)],
        getattr(how, direction),
        cpu=getattr(how, f"aten_{direction}") if for_aten and not how.dropout else None,
        cuda=getattr(fused, direction),
        heads=None if how.dropout else k.shape[:2],  # A mask is drawn for the whole.
        gpus=_cudnn_attention.gpus_for(q, k),
    )


def _settings(q: Array, dropout: float, causal: bool, scale: float | None, precision: Any) -> Any:
    if not 0 <= dropout < 1:
        raise NotLowerable  # csrc/kernels/attention.cpp never sends it here.
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return Attention(causal, scale, dropout, precision.matmul)


def _seeded(how: Attention, seed: Array, *operands: Array) -> tuple[Array, ...]:
    if not how.dropout:
        return jnp.zeros((), jnp.int64), *operands  # A seed that is left unread is never drawn.
    # Otherwise XLA would make all the layers' masks at once, and keep them and the scores.
    return lax.optimization_barrier((seed, *operands))


# Made for backends like this one: on the CPU, this operator and its backward only raise.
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
) -> list[Any]:
    how = _settings(q, dropout, causal, scale, precision)
    seed, q = _seeded(how, seed, q)
    y, log_total = _attend("forward", [q, k, v, seed], q, k, mask, how)
    # Backward draws the mask again from the seed. The offset that follows it has no use.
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
    how = _settings(q, dropout, causal, scale, precision)
    seed, grad, q = _seeded(how, seed, grad, q)
    return [*_attend("backward", [grad, q, k, v, y, log_total, seed], q, k, mask, how), None]


@infers(aten._scaled_dot_product_fused_attention_overrideable)
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *rest: Any, scale: Any) -> Any:
    scores = (*q.shape[:3], k.shape[2])
    torch._check(mask is None or torch.broadcast_shapes(mask.shape, scores) == scores)
    log_total = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    seed = q.new_empty((), dtype=torch.int64)
    return torch.empty_like(q), log_total, None, None, q.shape[2], k.shape[2], seed, seed, None


@infers(aten._scaled_dot_product_fused_attention_overrideable_backward)
def _(grad: torch.Tensor, *operands: Any, scale: Any) -> Any:
    return *(torch.empty_like(operand) for operand in operands[:3]), None
