"""Histograms. The last bin includes its upper edge."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ops._common import is_inexact


def _limits(x: Array, given: Any) -> tuple[Array, Array]:
    bounds = given or ((x.min(), x.max()) if x.size else (0, 1))
    low, high = (jnp.asarray(bound, x.dtype) for bound in bounds)
    require(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "got a range that is not finite")
    return low, high


def _count(bins: int, place: Array, inside: Array, weight: Any = 1) -> Array:
    # Integers where there are no weights: float32 stops counting at 2**24.
    counts = jnp.zeros(bins, jnp.result_type(weight))
    return counts.at[jnp.where(inside, place, bins)].add(weight, mode="drop")


@lowers(aten.histc, promote="widen", probe=False)
def histc(x: Array, bins: int, start: float, stop: float) -> Array:
    """Accepts integers too, as CUDA's kernel does."""
    x = x if is_inexact(x) else x.astype(jnp.float64)
    low, high = _limits(x, (start, stop) if start != stop or not x.size else None)
    low, high = low - (low == high), high + (low == high)
    place = ((x - low) * bins / (high - low)).astype(jnp.int64)
    return _count(bins, jnp.minimum(place, bins - 1), (x >= low) & (x <= high))


@lowers(aten._histogramdd_from_bin_tensors)
def in_bins(x: Array, edges: list[Array], *, weight: Array | None, density: bool) -> Array:
    flat, inside, volume = jnp.int64(0), jnp.bool(True), jnp.ones((), x.dtype)
    for values, edge in zip(x.reshape(-1, len(edges)).T, edges, strict=True):
        place = jnp.minimum(jnp.searchsorted(edge, values, side="right"), len(edge) - 1) - 1
        flat, volume = flat * (len(edge) - 1) + place, volume[..., None] * jnp.diff(edge)
        inside &= (values >= edge[0]) & (values <= edge[-1])
    counts = _count(volume.size, flat, inside, 1 if weight is None else weight.ravel())
    counts = counts.astype(x.dtype).reshape(volume.shape)
    return counts / counts.sum() / volume if density else counts


@lowers(aten._histogramdd_bin_edges)
def even_edges(x: Array, bins: list[int], *, range: Any, weight: Any, density: bool) -> list[Array]:
    edges = []
    for axis, count in enumerate(bins):
        low, high = _limits(x[..., axis], range and range[2 * axis : 2 * axis + 2])
        margin = jnp.where(low == high, 0.5, 0)
        edges.append(jnp.linspace(low - margin, high + margin, count + 1, dtype=x.dtype))
    return edges


@lowers(aten._histogramdd_from_bin_cts)
def in_even_bins(x: Array, bins: list[int], *, range: Any, weight: Any, density: bool) -> Array:
    edges = even_edges(x, bins, range=range, weight=weight, density=density)
    return in_bins(x, edges, weight=weight, density=density)


@lowers(aten.histogram.bins_tensor)
def with_edges(x: Array, edges: Array, *, weight: Array | None, density: bool) -> Any:
    return in_bins(x, [edges], weight=weight, density=density), edges


@lowers(aten.histogram.bin_ct)
def with_count(x: Array, bins: int, *, range: Any, weight: Array | None, density: bool) -> Any:
    edges = even_edges(x[..., None], [bins], range=range, weight=weight, density=density)
    return with_edges(x, edges[0], weight=weight, density=density)


def _check(x: torch.Tensor, bins: list[Any], weight: Any, limits: Any) -> list[int]:
    """Gives the number of bins along each axis. The rows of `x` are the points."""
    edges = [item for item in bins if isinstance(item, torch.Tensor)]
    counts = [len(item) - 1 for item in edges] or bins
    torch._check(x.is_floating_point() and x.ndim >= 2 and x.shape[-1] == len(bins))
    torch._check(min(counts) > 0 and all(e.ndim == 1 and e.dtype == x.dtype for e in edges))
    torch._check(weight is None or (weight.shape, weight.dtype) == (x.shape[:-1], x.dtype))
    if limits is not None:
        torch._check(len(limits) == 2 * len(bins))
        torch._check(all(map(operator.le, limits[::2], limits[1::2])))
    return counts


@infers(aten._histogramdd_from_bin_tensors, aten._histogramdd_from_bin_cts)
def _(x: torch.Tensor, bins: list[Any], *, weight: Any, density: bool, range: Any = None) -> Any:
    return x.new_empty(_check(x, bins, weight, range))


@infers(aten._histogramdd_bin_edges)
def _(x: torch.Tensor, bins: list[int], *, weight: Any, density: bool, range: Any) -> Any:
    return [x.new_empty(count + 1) for count in _check(x, bins, weight, range)]


@infers(aten.histogram)
def _(x: torch.Tensor, bins: Any, *, weight: Any, density: bool, range: Any = None) -> Any:
    (count,) = _check(x.reshape(-1, 1), [bins], None if weight is None else weight.ravel(), range)
    return x.new_empty(count), x.new_empty(count + 1)


@infers(aten.histc)
def _(x: torch.Tensor, bins: int, start: float, stop: float) -> Any:
    torch._check(bins > 0 and start <= stop and math.isfinite(stop - start))
    torch._check(not x.is_complex() and x.dtype != torch.bool)
    return x.new_empty(bins)
