"""Uniform, normal and Bernoulli numbers, and dropout."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, lowers
from torch_xlaplugin._lowering.ir import bounds
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops._common import Out, is_inexact

_STEP = np.uint64(0x9E3779B97F4A7C15)  # Between the states of SplitMix64.


@lowers(aten.uniform)
def uniform(like: Any, low: Scalar, high: Scalar, *, out: Out, rng: Array) -> Array:
    if jnp.issubdtype(out.dtype, jnp.complexfloating):
        pair = Out((2, *out.shape), jnp.finfo(out.dtype).dtype)
        return lax.complex(*uniform(like, low, high, out=pair, rng=rng))
    unit = jax.random.uniform(rng, out.shape, widened(out.dtype))
    value = cast(unit * (high - low) + low, out.dtype)
    # Rounding can reach the open end of the range.
    return jnp.where(value == cast(high, out.dtype), cast(low, out.dtype), value)


@lowers(aten.rand.default, aten.rand.generator, aten.rand_like)
def rand(like: Any, *, out: Out, rng: Array) -> Array:
    return uniform(like, 0.0, 1.0, out=out, rng=rng)


@lowers(aten.randn.default, aten.randn.generator, aten.randn_like)
def randn(like: Any, *, out: Out, rng: Array) -> Array:
    return jax.random.normal(rng, out.shape, widened(out.dtype))


@lowers(aten.normal_functional)
def normal_like(like: Array, mean: Scalar, std: Scalar, *, out: Out, rng: Array) -> Array:
    return randn(like, out=out, rng=rng) * std + mean


@lowers(aten.normal, promote="widen")
def normal(mean: Scalar, std: Scalar, size: Any = None, *, out: Out, rng: Array) -> Array:
    if not std.weak_type:
        require(std >= 0, RuntimeError, "expects all elements of std >= 0.0")
    return randn(size, out=out, rng=rng) * std + mean


def _draw(rng: Array, probability: Any, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(rng, shape, jnp.float32) < probability


@lowers(aten.bernoulli.p)
def bernoulli_like(like: Array, p: Scalar, *, rng: Array) -> Array:
    return _draw(rng, p, like.shape)


@lowers(aten.bernoulli.default, aten.bernoulli.Tensor, promote="widen")
def bernoulli(x: Array, p: Array | None = None, *, rng: Array) -> Array:
    p = x if p is None else p
    require((p >= 0) & (p <= 1), RuntimeError, "got a probability outside [0, 1]")
    return _draw(rng, p, x.shape)


def survivors(
    seed: Array, p: Any, shape: tuple[int, ...], part: Sequence[Array] | None = None
) -> Array:
    """A dropout mask, each element of which is false with probability `p`.

    Element i takes the high bits of SplitMix64's output i. That generator, which csrc/device uses
    too, mixes with two multiplications per element, where Philox needs twenty. If the last two
    axes are padded, `seed` is a vector in which their true sizes follow it. `part` asks for only
    some positions along each axis.
    """
    if seed.ndim or part:
        seed, last = (seed[0], seed[1:]) if seed.ndim else (seed, shape[-2:])
        index = jnp.zeros((), jnp.int64)
        for size, places in zip((*shape[:-2], *last), part or map(jnp.arange, shape), strict=True):
            index = (index * size)[..., None] + places
    else:
        size = math.prod(shape)
        is_small = isinstance(size, int) and size <= 2**32
        index = lax.iota(jnp.uint32 if is_small else jnp.uint64, size).reshape(shape)
    bits = seed.astype(jnp.uint64) + index.astype(jnp.uint64) * _STEP
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return (bits >> 33).astype(jnp.uint32) >= (cast(p, jnp.float32) * 2.0**31).astype(jnp.uint32)


def row_seeds(seed: Array, shape: tuple[int, ...]) -> Array:
    """For each row of the mask of `survivors`, the seed that draws that row alone."""
    start, (rows, columns) = (seed[0], seed[1:]) if seed.ndim else (seed, shape[-2:])
    matrices = jnp.arange(math.prod(shape[:-2]), dtype=jnp.int64).reshape(*shape[:-2], 1)
    return start + (matrices * rows + jnp.arange(shape[-2])) * columns * _STEP.view(np.int64)


def skipped(seed: Array, count: Array, shape: tuple[int, int]) -> Array:
    """The seed for which `survivors` leaves out the first `count` matrices of this shape."""
    start, rows, columns = seed if seed.ndim else (seed, *shape)
    start += (count * rows * columns) * _STEP.view(np.int64)
    return seed.at[0].set(start) if seed.ndim else start


@lowers(aten.native_dropout, promote="widen")
def dropout(x: Array, p: Scalar, train: bool | None, *, seed: Array) -> tuple[Any, Any]:
    if train is False:
        return x, True
    kept, share = survivors(seed, p, x.shape), cast(1 - p, x.dtype)
    return x * cast(kept, x.dtype) * jnp.where(share == 0, 0, 1 / share), kept


@lowers(aten.native_dropout_backward, promote="widen")
def dropout_backward(grad: Array, kept: Array, scale: Scalar) -> Array:
    return grad * cast(kept, grad.dtype) * scale


def _integers(rng: Array, low: Any, high: Any, out: Out) -> Array:
    """Uniform in [low, high). With no `high`, up to the last integer that the dtype holds."""
    if high is None and is_inexact(out):
        high = 2 ** (jnp.finfo(out.dtype).nmant + 1) + 1
    elif high is None:
        high = 2 if out.dtype == jnp.bool else min(jnp.iinfo(out.dtype).max + 1, 2**63 - 1)
    drawn = jax.random.randint(rng, out.shape, low, high, jnp.int64)
    return bounds.known_between(drawn, low, high - 1)


@lowers(aten.randint.low, aten.randint.low_generator)
def randint(low: Scalar, high: Scalar, size: list[int], *, out: Out, rng: Array) -> Array:
    return _integers(rng, low, high, out)


@lowers(aten.randint.default, aten.randint.generator)
def randint_below(high: Scalar, size: list[int], *, out: Out, rng: Array) -> Array:
    return _integers(rng, 0, high, out)


@lowers(aten.randint_like.low_dtype, aten.randint_like.low_generator_dtype)
@lowers(getattr(aten.random, "from"))
def random_between(like: Array, low: Scalar, high: Scalar | None, *, out: Out, rng: Array) -> Array:
    return _integers(rng, low, high, out)


@lowers(aten.random.default, aten.random.to, aten.randint_like.default, aten.randint_like.generator)
def random_below(like: Array, high: Scalar | None = None, *, out: Out, rng: Array) -> Array:
    return _integers(rng, 0, high, out)


@lowers(aten.randperm)
def randperm(count: int, *, rng: Array) -> Array:
    return bounds.known_below(jax.random.permutation(rng, count), count)
