"""Operators that copy elements to positions known from the shapes alone."""

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, lowers
from torch_xlaplugin._lowering.ir.specs import cast
from torch_xlaplugin._lowering.ops._common import axes_of


@lowers(aten.cat)
def cat(tensors: list[Array], dim: int, *, out: ShapeDtypeStruct) -> Array:
    # A 1-dim empty tensor may stand among tensors of any rank.
    return lax.concatenate([cast(t, out.dtype) for t in tensors if t.size], dim % len(out.shape))


@lowers(aten.stack)
def stack(tensors: list[Array], dim: int, *, out: ShapeDtypeStruct) -> Array:
    return jnp.stack([cast(t, out.dtype) for t in tensors], dim)


@lowers(aten.flip)
def flip(x: Array, dims: list[int]) -> Array:
    return lax.rev(x, axes_of(x, dims)) if dims else x


@lowers(aten.roll)
def roll(x: Array, shifts: list[Scalar], dims: list[int]) -> Array:
    rolled = x if dims else x.ravel()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        twice = jnp.concatenate([rolled, rolled], dim)
        rolled = lax.dynamic_slice_in_dim(twice, -shift % size, size, dim % rolled.ndim)
    return rolled.reshape(x.shape)


@lowers(aten.repeat)
def repeat(x: Array, repeats: list[int]) -> Array:
    return jnp.tile(x, repeats)


@lowers(aten.constant_pad_nd)
def constant_pad(x: Array, pad: list[int], value: Scalar) -> Array:
    edges = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(edges)) + edges[::-1])


def _diagonal_of(x: Array) -> Array:
    rows, columns = (lax.broadcasted_iota(jnp.int64, x.shape[-2:], axis) for axis in (0, 1))
    return columns - rows


@lowers(aten.tril)
def tril(x: Array, diagonal: Scalar) -> Array:
    return jnp.where(_diagonal_of(x) <= diagonal, x, jnp.zeros((), x.dtype))


@lowers(aten.triu)
def triu(x: Array, diagonal: Scalar) -> Array:
    return jnp.where(_diagonal_of(x) >= diagonal, x, jnp.zeros((), x.dtype))


@lowers(torch.ops.xlaplugin.barrier.default, probe=False)
def optimization_barrier(tensors: list[Array]) -> list[Array]:
    return barrier(*tensors)
