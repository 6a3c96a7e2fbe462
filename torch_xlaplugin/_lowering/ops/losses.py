"""Losses that look classes up by label or check their input. The others decompose."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, infers, lowers
from torch_xlaplugin._lowering.ir import bounds
from torch_xlaplugin._lowering.ir.checks import BAD_INDEX, checked_index, require, require_between
from torch_xlaplugin._lowering.ops._common import input_gradient

_NONE, _MEAN, _SUM = range(3)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward, promote="widen")
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array, Array]:
    axis = min(x.ndim - 1, 1)
    target = target.reshape(x.shape[:axis] + x.shape[axis + 1 :]).astype(jnp.int64)
    counts = target != ignored
    label = checked_index(bounds.without(target, ignored), x.shape[axis])
    picked = jnp.take_along_axis(x, jnp.expand_dims(label, axis), axis, mode="clip").squeeze(axis)
    weights = jnp.where(counts, jnp.ones((), x.dtype) if weight is None else weight[label], 0)
    losses = jnp.where(counts, -picked * weights, 0)
    if reduction == _NONE:
        return losses, jnp.zeros(()) if axis else weights
    return losses.sum() / (weights.sum() if reduction == _MEAN else 1), weights.sum()


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward, promote="widen")
def nll_loss_backward(
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: int,
    total_weight: Array,
) -> Array:
    axis = min(x.ndim - 1, 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).astype(jnp.int64)
    grad = grad.reshape(target.shape if reduction == _NONE else ())
    grad = grad / total_weight if reduction == _MEAN else grad
    grad = grad if weight is None else grad * weight.at[target].get(mode="clip")
    checked_index(bounds.without(target, ignored), x.shape[axis])
    hit = (lax.broadcasted_iota(jnp.int64, x.shape, axis) == target) & (target != ignored)
    return jnp.where(hit, -grad, 0)


def _reduced(losses: Array, reduction: int) -> Array:
    if reduction == _NONE:
        return losses
    return losses.sum() / (losses.size if reduction == _MEAN else 1)


@lowers(aten.binary_cross_entropy, promote="widen")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    require((x >= 0) & (x <= 1), RuntimeError, "needs all elements of input between 0 and 1")
    require((target >= 0) & (target <= 1), RuntimeError, "needs all targets between 0 and 1")
    target = target.reshape(x.shape)
    log_x, log_rest = jnp.maximum(jnp.log(x), -100), jnp.maximum(jnp.log1p(-x), -100)
    losses = (target - 1) * log_rest - target * log_x
    return _reduced(losses if weight is None else losses * weight, reduction)


@lowers(aten.multi_margin_loss, promote="widen")
def multi_margin_loss(
    x: Array, target: Array, p: float, margin: Scalar, weight: Array | None, reduction: int
) -> Array:
    x = jnp.atleast_2d(x)
    label = checked_index(target.reshape(len(x), 1), x.shape[1], error=BAD_INDEX)
    excess = margin - jnp.take_along_axis(x, label, 1) + x
    terms = jnp.where((excess > 0) & (jnp.arange(x.shape[1]) != label), excess, 0) ** int(p)
    return _reduced((terms if weight is None else terms * weight[label]).mean(1), reduction)


@lowers(aten.multi_margin_loss_backward, promote="widen")
def multi_margin_loss_backward(
    grad: Array, x: Array, target: Array, p: float, margin: Scalar, weight: Any, reduction: int
) -> Array:
    return input_gradient(
        lambda x: multi_margin_loss(x, target, p, margin, weight, reduction), x, grad
    )


@lowers(aten.multilabel_margin_loss_forward, promote="widen")
def multilabel_margin_loss(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    x, target = jnp.atleast_2d(x, target)
    classes = x.shape[1]
    require_between(target, -1, classes - 1, BAD_INDEX, f"got a label outside [-1, {classes})")
    # The labels of a row end at its first -1.
    listed = (target < 0).cumsum(1) == 0
    label = jnp.where(listed, target, 0)
    is_target = (listed[..., None] & (label[..., None] == jnp.arange(classes))).any(1)
    excess = 1 - jnp.take_along_axis(x, label, 1, mode="clip")[..., None] + x[:, None]
    terms = jnp.where(listed[..., None] & ~is_target[:, None] & (excess > 0), excess, 0)
    return _reduced(terms.sum((1, 2)) / classes, reduction), is_target


@lowers(aten.multilabel_margin_loss_backward, promote="widen")
def multilabel_margin_loss_backward(
    grad: Array, x: Array, target: Array, reduction: int, is_target: Array
) -> Array:
    return input_gradient(lambda x: multilabel_margin_loss(x, target, reduction)[0], x, grad)


@infers(aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward)
def _(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    return x.new_empty(x.shape)
