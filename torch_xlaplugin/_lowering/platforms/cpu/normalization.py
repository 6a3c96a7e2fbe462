"""Layer norm on the CPU. XLA stores each operand of a sum, and so makes a dozen passes over it."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._lowering.ops.normalization import normalize_layer, normalize_layer_backward
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

_OWN = torch.ops.xlaplugin
_MIN_ELEMENTS, _MIN_ELEMENTS_FOR_A_THREAD = 1 << 13, 1 << 15
_MIN_WIDTH, _MAX_WIDTH = 16, 1 << 13  # A longer row would need sums in a tree.


def _suits(x: Array, *others: Array, rank: int, **_: Any) -> bool:
    fits = _MIN_WIDTH <= math.prod(x.shape[-rank:]) <= _MAX_WIDTH and x.size >= _MIN_ELEMENTS
    return fits and x.ndim > rank and all(each.dtype == jnp.float32 for each in (x, *others))


def _call(
    op: Any, operands: Sequence[Array], results: Sequence[Array], rank: int, *numbers: float
) -> list[Array]:
    """Threads share out the rows. Arrays of `rank` dimensions are the same for every row."""
    rows = math.prod(operands[0].shape[:-rank])

    def stored(make: Any, x: Array) -> kernels.Stored:
        return make(x.reshape(rows, -1), 0) if x.ndim > rank else make(x.ravel())

    arguments = [*(stored(kernels.operand, x) for x in operands), *numbers]
    wanted = {i: stored(kernels.result, like) for i, like in enumerate(results)}
    slices = min(rows, operands[0].size // _MIN_ELEMENTS_FOR_A_THREAD)
    found = kernels.call_aten(op, arguments, wanted, slices)
    return [x.reshape(like.shape) for x, like in zip(found, results, strict=True)]


@replaces(normalize_layer, "cpu", "layer_norm", when=_suits)
def _forward(x: Array, *parameters: Array, rank: int, eps: float, scales: bool) -> list[Array]:
    ones = jnp.ones(x.shape[-rank:], x.dtype)
    # Adding -0 changes no number, not even a zero's sign.
    weight, bias, *_ = *[ones] * (not scales), *parameters, jnp.full_like(ones, -0.0)
    statistic = x[(..., *[slice(1)] * rank)]
    results = [x, statistic, statistic]
    return _call(_OWN.layer_norm.default, [x, weight, bias], results, rank, float(eps))


@replaces(normalize_layer_backward, "cpu", "layer_norm", when=_suits)
def _backward(
    grad: Array, x: Array, mean: Array, scale: Array, *given: Array, rank: int
) -> list[Array]:
    weight, *_ = *given, jnp.ones(x.shape[-rank:], x.dtype)
    operands = [grad, x, mean, scale, weight]
    return _call(_OWN.layer_norm_backward.default, operands, [x, weight, weight], rank)
