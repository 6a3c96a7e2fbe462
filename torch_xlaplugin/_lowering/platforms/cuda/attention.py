"""Half-precision attention by cuDNN's fused kernels.

cuDNN's own dropout is of no use here. XLA bakes its seed into the program and counts each kernel's
runs, so no generator could seed it, and backward would draw another mask than forward whenever the
two had not run equally often. Our mask goes in as a bias instead. That takes a second call in each
pass, because dropout comes after the softmax: the kept weights use the normaliser of all weights.
Where that bias would be large, a loop takes a few samples of the batch at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.ir.specs import cast
from torch_xlaplugin._lowering.ops.attention import Attention, attend, attend_backward
from torch_xlaplugin._lowering.ops.random import skipped, survivors
from torch_xlaplugin._lowering.platforms.cuda import cudnn
from torch_xlaplugin._lowering.selection import replaces

_MAX_DROPPED_SCORES = 1 << 28

# These replace -inf, which cuDNN can turn into NaN. They are powers of two, so they scale exactly.
_HIDDEN = {"float16": -(2.0**15), "bfloat16": -(2.0**41)}

# A mask row whose maximum is below this hides all its keys with some large finite number.
_MASKED_ROW = -(2.0**10)
# Below this, the scores are lost when added to the mask in float32, and eager weighs keys equally.
_UNIFORM_ROW = -(2.0**30)


def _samples_at_once(q: Array, k: Array, how: Attention) -> int:
    """It divides the batch, and is 0 if dropout's bias would be too large for a single sample."""
    batch, most = q.shape[0], _MAX_DROPPED_SCORES // math.prod([*q.shape[1:3], k.shape[2]])
    if not how.dropout or most >= batch:
        return batch
    return max((count for count in range(1, most + 1) if batch % count == 0), default=0)


def _suits(q: Array, k: Array, how: Attention) -> bool:
    """With one query or one key the scores are a mere vector, and cuDNN may have no backward."""
    if how.learns_mask or not _samples_at_once(q, k, how):
        return False
    return q.dtype.name in _HIDDEN and 1 not in (q.shape[2], k.shape[2]) and q.shape[3] <= 256


def _gpus(x: Array, *_: Array) -> range:
    """The compute capabilities that have kernels for these heads, both forward and backward."""
    return range(80, 1000) if x.shape[3] <= 128 else range(90, 100)


def _padded(x: Array, multiples: tuple[int, ...], value: float = 0) -> Array:
    edges = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, edges, constant_values=value)


class _Problem:
    """The operands padded for cuDNN: features in multiples of 8, even lengths with a bias."""

    def __init__(
        self, how: Attention, kernels: cudnn.Kernels, q: Array, k: Array, v: Array, *mask: Array
    ) -> None:
        self._how, self._kernels = how, kernels
        # Projections and caches store their results in these orders, so no data moves.
        self._order = (0, 1, 2, 3) if how.is_cached else (0, 2, 1, 3)
        self._hidden = _HIDDEN[q.dtype.name]
        self._scores = (*q.shape[:3], k.shape[2])
        self._unit = 2 if mask or how.dropout else 1
        self.blind: Any = False  # For each query, whether it may see no key at all.
        bias = None
        if mask:
            bias = cast(mask[0], jnp.float32)
            top = bias.max(-1, keepdims=True)
            self.blind = top[..., 0] == -jnp.inf
            # The softmax ignores a shift, and a fully masked row has to stay above `_HIDDEN`.
            bias -= jnp.where((top < _MASKED_ROW) & (top > -jnp.inf), top, 0)
            bias = jnp.maximum(bias, self._hidden)
            if float(jnp.finfo(mask[0].dtype).min) < _UNIFORM_ROW:
                q = jnp.where(top < _UNIFORM_ROW, 0, q)
        elif k.shape[2] % self._unit:
            bias = jnp.zeros((1, 1, 1, 1))
        self._mask = None if bias is None else cast(bias, q.dtype)
        self.q, self.k, self.v = map(self.packed, (q, k, v))

    def packed(self, x: Array) -> Array:
        return _padded(x, (1, 1, self._unit, 8)).transpose(self._order)

    def unpacked(self, x: Array, like: Array) -> Array:
        return x.transpose(self._order)[:, :, : like.shape[2], : like.shape[3]]

    def bias(self, seed: Array | None = None) -> Array | None:
        """With a `seed`, it also hides the weights that dropout drops."""
        bias = self._mask
        if seed is not None:
            kept = survivors(seed, self._how.dropout, self._scores)
            bias = jnp.where(kept, self.q.dtype.type(0) if bias is None else bias, self._hidden)
        if bias is None:
            return None
        # cuDNN broadcasts only batch and heads.
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], *self._scores[2:]))
        return _padded(cast(bias, self.q.dtype), (1, 1, 2, 2), self._hidden)

    def forward(self, bias: Array | None) -> tuple[Array, Array]:
        """The result, and the logarithm of each query's normaliser."""
        y, logs = self._kernels.forward(self.q, self.k, self.v, bias, self._how)
        return y, logs[:, :, : self._scores[2]]

    def backward(self, v: Array, bias: Array | None, logs: Array, y: Array, grad: Array) -> Any:
        logs = _padded(logs, (1, 1, self._unit), -self._hidden)  # Padding weighs nothing.
        return self._kernels.backward(self.q, self.k, v, bias, logs, y, grad, self._how)


def _forward(
    kernels: cudnn.Kernels, q: Array, k: Array, v: Array, seed: Array, *mask: Array, how: Attention
) -> list[Array]:
    """Only `_backward` can use its normaliser, in which the mask's rows may be shifted."""
    problem = _Problem(how, kernels, q, k, v, *mask)
    y, logs = problem.forward(problem.bias())
    # Under so large a normaliser, a query that sees no key has zero weights and gradients.
    logs = jnp.where(problem.blind, -_HIDDEN[q.dtype.name], logs)
    if not how.dropout:
        blind = jnp.expand_dims(problem.blind, -1)
        return [jnp.where(blind, 0, problem.unpacked(y, q)), logs]
    y, kept_logs = problem.forward(problem.bias(seed))
    share = (lax.exp(kept_logs - logs) / (1 - how.dropout))[..., None]
    return [cast(jnp.where(share == 0, 0, problem.unpacked(y, q) * share), q.dtype), logs]


def _backward(kernels: cudnn.Kernels, *operands: Array, how: Attention) -> list[Array]:
    grad, q, k, v, y, logs, seed, *mask = operands
    problem = _Problem(how, kernels, q, k, v, *mask)
    y, grad = problem.packed(y), problem.packed(grad)
    if not how.dropout:
        gradients = problem.backward(problem.v, problem.bias(), logs, y, grad)
    else:
        # A score's gradient is weight * (grad . value - grad . y). The first term covers the
        # weights that were kept, scaled up, and the second covers all weights.
        scaled = logs + math.log1p(-how.dropout)
        kept = problem.backward(problem.v, problem.bias(seed), scaled, jnp.zeros_like(y), grad)
        every = problem.backward(jnp.zeros_like(problem.v), problem.bias(), logs, y, grad)
        gradients = kept[0] + every[0], kept[1] + every[1], kept[2]
    return list(map(problem.unpacked, gradients, (q, k, v)))


def _by_samples(
    lowering: Callable[..., list[Array]], kernels: cudnn.Kernels, *operands: Array, how: Attention
) -> list[Array]:
    q, k = operands[:2] if lowering is _forward else operands[1:3]
    if (count := _samples_at_once(q, k, how)) == len(q):
        return lowering(kernels, *operands, how=how)

    def part(x: Array, first: Array) -> Array:
        if x.ndim < 3:
            return skipped(x, first * q.shape[1], (q.shape[2], k.shape[2]))
        return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, first, count)

    def some(first: Array) -> list[Array]:
        return lowering(kernels, *(part(x, first) for x in operands), how=how)

    return [lax.collapse(x, 0, 2) for x in lax.map(some, jnp.arange(0, len(q), count))]


for _function, _lowering, _when in (
    (attend, _forward, lambda q, k, *_, how: _suits(q, k, how)),
    (attend_backward, _backward, lambda grad, q, k, *_, how: _suits(q, k, how)),
):
    _plain = functools.partial(_by_samples, _lowering, cudnn.STAND_IN)
    replaces(_function, "cuda", "cudnn_attention", when=_when, capabilities=_gpus, stand_in=_plain)(
        functools.partial(_by_samples, _lowering, cudnn.LIBRARY)
    )
