"""Scaled dot-product attention as one operator, so that no platform has to keep its scores."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Precision, aten, infers, lowers
from torch_xlaplugin._lowering.ir.rounding import rounded
from torch_xlaplugin._lowering.ir.specs import NotLowerable, cast, widened
from torch_xlaplugin._lowering.ops.random import survivors
from torch_xlaplugin._lowering.selection import replaceable_by_heads


class Attention(NamedTuple):
    """Static settings, and the portable arithmetic on (batch, heads, positions, features)."""

    causal: bool
    scale: float
    dropout: float
    precision: lax.Precision

    def _matmul(self, pattern: str, a: Array, b: Array) -> Array:
        sum_dtype = widened(b.dtype)
        return jnp.einsum(
            pattern, cast(a, b.dtype), b, precision=self.precision, preferred_element_type=sum_dtype
        )

    def _scores(self, q: Array, k: Array, mask: tuple[Array, ...]) -> Array:
        # Without the guard, LLVM would fuse the scaling into the subtraction of the maximum.
        scores = rounded(self._matmul("bhtd,bhsd->bhts", q, _repeated(k, q)) * self.scale)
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
        mixed = self._matmul("bhts,bhsd->bhtd", self._dropped(weights, seed), _repeated(v, q))
        return [cast(mixed / total, q.dtype), (top + lax.log(total))[..., 0]]

    def backward(
        self, grad: Array, q: Array, k: Array, v: Array, y: Array, log_total: Array, *rest: Array
    ) -> list[Array]:
        seed, mask = rest[0], rest[1:]
        weights = lax.exp(self._scores(q, k, mask) - log_total[..., None])
        d_weights = self._dropped(self._matmul("bhtd,bhsd->bhts", grad, _repeated(v, q)), seed)
        mean = (cast(grad, weights.dtype) * cast(y, weights.dtype)).sum(-1, keepdims=True)
        d_scores = weights * (d_weights - mean) * self.scale

        def per_key(left: Array, right: Array) -> Array:
            each = self._matmul("bhts,bhtd->bhsd", left, right)
            return each.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2)

        d_query = self._matmul("bhts,bhsd->bhtd", d_scores, _repeated(k, q))
        d_value = per_key(self._dropped(weights, seed), grad)
        return [cast(g, q.dtype) for g in (d_query, per_key(d_scores, q), d_value)]


def _heads(*operands: Array, how: Attention) -> tuple[int, ...] | None:
    """The batch and heads of the third operand, a key or value. Dropout's mask cannot be split."""
    return None if how.dropout else operands[2].shape[:2]


@replaceable_by_heads(_heads)
def attend(*operands: Array, how: Attention) -> list[Array]:
    return how.forward(*operands)


@replaceable_by_heads(_heads)
def attend_backward(*operands: Array, how: Attention) -> list[Array]:
    return how.backward(*operands)


def _repeated(x: Array, q: Array) -> Array:
    """Keys or values, with a head for each head of the query."""
    return x if x.shape[1] == q.shape[1] else jnp.repeat(x, q.shape[1] // x.shape[1], 1)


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
) -> list[Any]:
    how = _settings(q, dropout, causal, scale, precision)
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
    how = _settings(q, dropout, causal, scale, precision)
    seed, grad, q = _seeded(how, seed, grad, q)
    return [*attend_backward(grad, q, k, v, y, log_total, seed, *_masks(mask), how=how), None]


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
