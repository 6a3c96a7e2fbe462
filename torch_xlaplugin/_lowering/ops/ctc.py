"""Connectionist temporal classification."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers, rewrites
from torch_xlaplugin._lowering.ir.checks import require

# Stands for the logarithm of zero, whose gradients would be NaN.
_NEVER = -1e30


def _width(log_probs: Any, targets: Any) -> int:
    """The most labels that a target can have and still be aligned."""
    return min(targets.shape[-1], len(log_probs))


def _states(log_probs: Array, targets: Array, lengths: Array, blank: int) -> Array:
    """Each target with a blank around every label."""
    place = jnp.arange(_width(log_probs, targets))
    if targets.ndim == 1:
        targets = targets.at[(lengths.cumsum() - lengths)[:, None] + place].get(mode="clip")
    labels = jnp.where(place < lengths[:, None], targets[:, : len(place)], blank)
    # Value bounds cannot tell labels from padding, so this is always a late check.
    classes = log_probs.shape[2]
    require((labels >= 0) & (labels < classes), IndexError, f"got a label outside [0, {classes})")
    labels = jnp.clip(labels, 0, classes - 1).astype(jnp.int32)
    return lax.pad(labels, jnp.int32(blank), [(0, 0, 0), (1, 1 if len(place) else 0, 1)])


def _align(log_probs: Array, states: Array, frames: Array, lengths: Array) -> tuple[Array, Array]:
    """The negative log-likelihoods, and the forward variables of every frame."""
    place = jnp.arange(states.shape[1])
    may_skip = (states != jnp.roll(states, 2, 1)) & (place >= 2)

    def advance(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        time, scores = frame
        stepped = jnp.where(place >= 1, jnp.roll(alpha, 1, 1), _NEVER)
        skipped = jnp.where(may_skip, jnp.roll(alpha, 2, 1), _NEVER)
        reached = jax.nn.logsumexp(jnp.stack([alpha, stepped, skipped]), 0)
        emitted = jnp.maximum(jnp.take_along_axis(scores, states, 1), _NEVER)
        alpha = jnp.where((time < frames)[:, None], reached + emitted, alpha)
        return alpha, alpha

    start = jnp.full(states.shape, _NEVER, log_probs.dtype).at[:, 0].set(0)
    last, alphas = lax.scan(advance, start, (jnp.arange(len(log_probs)), log_probs))
    final = (place == 2 * lengths[:, None]) | (place == 2 * lengths[:, None] - 1)
    loss = -jax.nn.logsumexp(jnp.where(final, last, _NEVER), 1)
    return jnp.where(loss > -_NEVER / 2, jnp.inf, loss), alphas.swapaxes(0, 1)


@lowers(aten._ctc_loss.Tensor, promote="widen", probe=False)
def ctc_loss(
    log_probs: Array, targets: Array, frames: Array, lengths: Array, blank: int, zero_infinity: bool
) -> tuple[Array, Array]:
    taken = lengths.sum() if targets.ndim == 1 else lengths
    fits = (lengths >= 0) & (taken <= targets.shape[-1])
    require(fits, RuntimeError, "got target lengths that do not fit the targets")
    fits = (frames >= 0) & (frames <= len(log_probs))
    require(fits, RuntimeError, f"got an input length outside [0, {len(log_probs)}]")
    return _align(log_probs, _states(log_probs, targets, lengths, blank), frames, lengths)


@lowers(aten._ctc_loss_backward.Tensor, promote="widen", probe=False)
def ctc_loss_backward(
    grad: Array,
    log_probs: Array,
    targets: Array,
    frames: Array,
    lengths: Array,
    loss: Array,
    alphas: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    states = _states(log_probs, targets, lengths, blank)
    slope = jax.grad(lambda x: _align(x, states, frames, lengths)[0].sum())(log_probs)
    # Eager adds the probabilities, which the gradient of a log_softmax then cancels.
    slope = (slope + jnp.exp(log_probs)) * grad[:, None]
    slope = jnp.where((loss == jnp.inf)[:, None], 0 if zero_infinity else jnp.nan, slope)
    return jnp.where((jnp.arange(len(log_probs))[:, None] < frames)[..., None], slope, 0)


@infers(aten._ctc_loss.Tensor)
def _(log_probs: Any, targets: Any, frames: Any, lengths: Any, blank: int, _: bool) -> Any:
    time, batch, classes = log_probs.shape
    torch._check(0 <= blank < classes and frames.shape == lengths.shape == (batch,))
    torch._check(targets.shape[:-1] in ((), (batch,)) and log_probs.numel() > 0)
    torch._check(log_probs.is_floating_point() and targets.dtype in (torch.int32, torch.int64))
    states = 2 * _width(log_probs, targets) + 1
    return log_probs.new_empty(batch), log_probs.new_empty(batch, time, states)


@infers(aten._ctc_loss_backward.Tensor)
def _(grad: torch.Tensor, log_probs: torch.Tensor, *rest: Any) -> Any:
    return log_probs.new_empty(log_probs.shape)


def _on_device(log_probs: torch.Tensor, *values: Any) -> list[torch.Tensor]:
    """Lengths differ from batch to batch. As tensors they cost no compile."""
    return [torch.as_tensor(value).to(log_probs.device) for value in values]


@rewrites(aten._ctc_loss.default)
def with_listed_lengths(log_probs: torch.Tensor, *rest: Any) -> Any:
    return aten._ctc_loss.Tensor(log_probs, *_on_device(log_probs, *rest[:3]), *rest[3:])


@rewrites(aten._ctc_loss_backward.default)
def backward_with_listed_lengths(grad: torch.Tensor, log_probs: torch.Tensor, *rest: Any) -> Any:
    return aten._ctc_loss_backward.Tensor(grad, log_probs, *_on_device(grad, *rest[:3]), *rest[3:])
