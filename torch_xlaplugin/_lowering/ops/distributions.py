"""Samplers beyond the uniform and the normal, and their reparameterised gradients."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.scipy import special

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, infers, lowers
from torch_xlaplugin._lowering.ir import bounds
from torch_xlaplugin._lowering.ir.checks import require


def _open_unit(rng: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Uniform in (0, 1), for transforms that are infinite at the ends."""
    return jnp.maximum(jax.random.uniform(rng, shape, dtype), jnp.finfo(dtype).eps / 2)


def _splittable(rng: Array) -> Array:
    """JAX's rejection samplers are written for Threefry keys."""
    return jax.random.wrap_key_data(jax.random.bits(rng, (2,), jnp.uint32), impl="threefry2x32")


@lowers(aten.exponential, promote="widen")
def exponential(like: Array, rate: Scalar, *, rng: Array) -> Array:
    return -jnp.log(_open_unit(rng, like.shape, like.dtype)) / rate


@lowers(aten.cauchy, promote="widen")
def cauchy(like: Array, median: Scalar, scale: Scalar, *, rng: Array) -> Array:
    return median + scale * jnp.tan(math.pi * (_open_unit(rng, like.shape, like.dtype) - 0.5))


@lowers(aten.log_normal, promote="widen")
def log_normal(like: Array, mean: Scalar, std: Scalar, *, rng: Array) -> Array:
    return jnp.exp(jax.random.normal(rng, like.shape, like.dtype) * std + mean)


@lowers(aten.geometric)
def geometric(like: Array, p: Scalar, *, rng: Array) -> Array:
    unit = _open_unit(rng, like.shape, jnp.promote_types(like.dtype, jnp.float32))
    return jnp.ceil(jnp.log(unit) / jnp.log1p(-p))


@lowers(aten.poisson, promote="widen")
def poisson(rate: Array, *, rng: Array) -> Array:
    require(rate >= 0, RuntimeError, "got a negative rate")
    # JAX's rejection test is in float32, which is too coarse for a large rate. There a normal
    # distribution, corrected for skewness, is more accurate.
    small = jax.random.poisson(_splittable(rng), jnp.where(rate < 1e4, rate, 0), dtype=jnp.int32)
    z = jax.random.normal(jax.random.fold_in(rng, 1), rate.shape, rate.dtype)
    return jnp.where(rate < 1e4, small, jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6))


@lowers(aten.binomial)
def binomial(count: Array, p: Array, *, rng: Array) -> Array:
    count, p = count.astype(jnp.float64), p.astype(jnp.float64)
    drawn = jax.random.binomial(_splittable(rng), count, p, dtype=jnp.float64)
    return jnp.where((count <= 0) | (p <= 0), 0, jnp.where(p >= 1, count, drawn))


@lowers(aten._standard_gamma, promote="widen")
def gamma(shape: Array, *, out: Any, rng: Array) -> Array:
    drawn = jax.random.gamma(_splittable(rng), shape, dtype=shape.dtype)
    return jnp.maximum(drawn, float(jnp.finfo(out.dtype).tiny))


@lowers(aten._standard_gamma_grad, promote="widen")
def gamma_grad(shape: Array, sample: Array) -> Array:
    return lax.random_gamma_grad(shape, sample)


@lowers(aten._sample_dirichlet, promote="widen")
def dirichlet(concentration: Array, *, out: Any, rng: Array) -> Array:
    logs = jax.random.loggamma(_splittable(rng), concentration, dtype=concentration.dtype)
    limits = jnp.finfo(out.dtype)
    return jnp.clip(jax.nn.softmax(logs), float(limits.tiny), 1 - float(limits.epsneg))


@lowers(aten._dirichlet_grad)
def dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """How a Beta sample at a fixed quantile moves with `alpha`, divided by `1 - x`."""
    x, a, total = (value.astype(jnp.float64) for value in (x, alpha, total))
    b, upper = total - a, x > a / total
    # JAX has no derivative of the distribution function by a parameter. This is a central
    # difference of the nearer tail, which suffers no cancellation.
    step = 1e-4 * jnp.minimum(a, jnp.sqrt(a))
    near = jnp.stack([a - step, a + step])
    tails = lax.betainc(
        jnp.where(upper, b, near),
        jnp.where(upper, near, b),
        jnp.broadcast_to(jnp.where(upper, 1 - x, x), near.shape),
    )
    slope = jnp.where(upper, -1, 1) * (tails[0] - tails[1]) / (2 * step)
    log_beta = special.gammaln(a) + special.gammaln(b) - special.gammaln(total)
    return slope * jnp.exp(log_beta - (a - 1) * jnp.log(x) - b * jnp.log1p(-x))


@infers(aten.poisson, aten._standard_gamma, aten._standard_gamma_grad)
@infers(aten._sample_dirichlet, aten._dirichlet_grad, aten.binomial)
def _(x: torch.Tensor, *rest: Any) -> Any:
    torch._check(x.is_floating_point())
    others = [other for other in rest if isinstance(other, torch.Tensor)]
    torch._check(all(other.dtype == x.dtype for other in others))
    return x.new_empty(torch.broadcast_shapes(x.shape, *(other.shape for other in others)))


@lowers(aten.multinomial, promote="widen")
def multinomial(weights: Array, count: int, replacement: bool, *, rng: Array) -> Array:
    valid = (weights >= 0) & (weights < jnp.inf)
    require(valid, RuntimeError, "got a probability tensor with inf, nan or an element < 0")
    require((weights > 0).any(-1), RuntimeError, "got probabilities whose sum is not positive")
    if not replacement or count == 1:
        # A race of exponential clocks: the order of arrival is a draw without replacement.
        times = -jnp.log(_open_unit(rng, weights.shape, weights.dtype))
        speeds = jnp.log(weights) - jnp.log(times)
        return speeds.argmax(-1) if count == 1 else lax.top_k(speeds, count)[1]
    rows = jnp.atleast_2d(weights).astype(jnp.float64)
    # A parallel sum rounds each prefix differently, which must not give width to a zero weight.
    edges = lax.cummax(jnp.where(rows > 0, rows.cumsum(1), 0), 1)
    points = _open_unit(rng, (len(rows), count), jnp.float64) * edges[:, -1:]
    return bounds.known_below(jax.vmap(jnp.searchsorted)(edges, points), rows.shape[1])


@lowers(aten.rrelu_with_noise.default, aten.rrelu_with_noise_, promote="widen")
def rrelu(x: Array, noise: Array, low: Scalar, high: Scalar, training: bool, *, rng: Array) -> Any:
    if not training:
        return jnp.where(x > 0, x, x * ((low + high) / 2)), None
    slope = jnp.where(x <= 0, low + (high - low) * jax.random.uniform(rng, x.shape, x.dtype), 1)
    return x * slope, slope
