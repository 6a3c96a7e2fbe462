"""Reflection and replication padding, and sliding blocks as columns."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, lowers
from torch_xlaplugin._lowering.ir.sizes import are_dynamic
from torch_xlaplugin._lowering.ops._common import Out, input_gradient

Ints = list[int]


def _by_index(mode: str, x: Array, how: tuple[int, tuple[int, int]]) -> Array:
    axis, (low, high) = how
    if (low, high) == (0, 0):
        return x
    index, last = jnp.arange(x.shape[axis] + low + high) - low, x.shape[axis] - 1
    index = last - abs(last - abs(index)) if mode == "reflect" else jnp.maximum(index, 0)
    return jnp.take(x, index, axis, mode="clip")


def _register_padding(name: str, mode: str) -> None:
    @lowers(*(getattr(aten, f"{name}_pad{rank}d") for rank in (1, 2, 3)))
    def pad(x: Array, padding: Ints) -> Array:
        edges = [(0, 0)] * (x.ndim - len(padding) // 2)
        edges += list(zip(padding[::2], padding[1::2], strict=True))[::-1]
        if are_dynamic(x):
            return functools.reduce(functools.partial(_by_index, mode), enumerate(edges), x)
        # Cropping comes last: one side may mirror what the other side drops.
        grown = jnp.pad(x, np.maximum(edges, 0), mode)
        crops = [(min(low, 0), min(high, 0), 0) for low, high in edges]
        return lax.pad(grown, np.zeros((), x.dtype), crops)

    @lowers(*(getattr(aten, f"{name}_pad{rank}d_backward") for rank in (1, 2, 3)), promote="widen")
    def pad_backward(grad: Array, x: Array, padding: Ints) -> Array:
        return input_gradient(lambda x: pad(x, padding), jnp.zeros(x.shape, grad.dtype), grad)


_register_padding("reflection", "reflect")
_register_padding("replication", "edge")


@lowers(aten.im2col)
def im2col(x: Array, kernel: Ints, gap: Ints, padding: Ints, stride: Ints) -> Array:
    lead = x.ndim - 2
    x = jnp.pad(x, [(0, 0)] * lead + [(edge, edge) for edge in padding])
    for d in range(2):
        span = x.shape[d - 2] - (kernel[d] - 1) * gap[d]
        starts = range(0, kernel[d] * gap[d], gap[d])
        taps = [lax.slice_in_dim(x, s, s + span, stride[d], x.ndim + d - 2) for s in starts]
        x = jnp.stack(taps, lead + d)
    channels = x.shape[lead - 1] * kernel[0] * kernel[1]
    return x.reshape(*x.shape[: lead - 1], channels, x.shape[-2] * x.shape[-1])


@lowers(aten.col2im, promote="widen")
def col2im(
    x: Array, size: Any, kernel: Ints, gap: Ints, pad: Ints, stride: Ints, *, out: Out
) -> Array:
    columns = x.astype(jnp.float32) if x.dtype == jnp.bool else x
    zeros = jnp.zeros(out.shape, columns.dtype)
    return input_gradient(lambda image: im2col(image, kernel, gap, pad, stride), zeros, columns)
