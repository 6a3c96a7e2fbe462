"""Rules for primitives that compute. Padding is masked only where it would reach a real element."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.dynamic.buckets import extent_of
from torch_xlaplugin._lowering.dynamic.interpreter import bound, evaluate, rule, shape_of
from torch_xlaplugin._lowering.dynamic.padded import NoRuleError, Padded, Padder, along, plain
from torch_xlaplugin._lowering.ir.primitives import ELEMENTWISE, REDUCTIONS
from torch_xlaplugin._lowering.ops.indexing import neutral

_COMBINES = {"sum": "add", "prod": "multiply", "and": "all", "logsumexp": "max"}


@rule("size_value")
def size_value(padder: Padder, eqn: JaxprEqn) -> Padded:
    return plain(padder.value(eqn.params["get"](), np.int64))


@rule(" ".join(ELEMENTWISE))
def elementwise(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    operands = tuple(padder.aligned(operands))
    results = bound(eqn, *(x.array for x in operands))
    results = results if eqn.primitive.multiple_results else [results]
    axes = list(plain(results[0]).axes)
    for x in operands:
        for dim in x.dynamic:
            axes[dim] = x.axes[dim]
    return [Padded(result, tuple(axes)) for result in results]


@rule("bitcast_convert_type")
def bitcast(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    """Between dtypes of different widths, it adds or removes a last axis, which is static."""
    array = bound(eqn, x.array)
    return Padded(array, (*x.axes, *plain(array).axes[len(x.axes) :])[: array.ndim])


@rule("optimization_barrier")
def barrier(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    arrays = bound(eqn, *(x.array for x in operands))
    return [Padded(array, x.axes) for array, x in zip(arrays, operands, strict=True)]


@rule("sharding_constraint")
def sharding_constraint(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    return Padded(bound(eqn, x.array), x.axes)


def identity(how: str, dtype: Any) -> Any:
    """The value that a reduction, named as in its primitive, ignores."""
    how = _COMBINES.get(how, how)
    return ~np.zeros((), dtype) if how == "all" else neutral(how, dtype)


def _without(x: Padded, dims: Any) -> Any:
    return tuple(axis for dim, axis in enumerate(x.axes) if dim not in dims)


@rule(" ".join(REDUCTIONS))
def reduction(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    dims, fill = eqn.params["axes"], identity(eqn.primitive.name[7:], x.array.dtype)
    return Padded(bound(eqn, padder.masked(x, dims, fill)), _without(x, dims))


@rule("argmax argmin")
def index_of_extreme(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    """The first of equal elements wins, so padding loses even to an infinity."""
    x = padder.compact(x, dims := eqn.params["axes"])
    fill = identity(eqn.primitive.name[3:], x.array.dtype)
    return Padded(bound(eqn, padder.masked(x, dims, fill)), _without(x, dims))


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def cumulative(padder: Padder, eqn: JaxprEqn, x: Padded) -> Padded:
    fill = identity(eqn.primitive.name[3:], x.array.dtype)
    return Padded(bound(eqn, padder.masked(x, [eqn.params["axis"]], fill)), x.axes)


@rule("dot_general")
def dot(padder: Padder, eqn: JaxprEqn, a: Padded, b: Padded) -> Padded:
    (a_summed, b_summed), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        axis = max(a.axes[i], b.axes[j], key=len)
        a, b = padder.laid_out(a, i, axis), padder.laid_out(b, j, axis)
    # Both are masked, since 0 times NaN is NaN.
    array = bound(eqn, padder.masked(a, a_summed), padder.masked(b, b_summed))
    free = *_without(a, (*a_summed, *a_batch)), *_without(b, (*b_summed, *b_batch))
    return Padded(array, (*(a.axes[dim] for dim in a_batch), *free))


@rule("sort")
def sort(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> list[Padded]:
    dim = eqn.params["dimension"]
    operands = tuple(padder.aligned([padder.compact(x, [dim]) for x in operands]))
    arrays, axes = [x.array for x in operands], operands[0].axes
    if (real := padder.is_real(axes, [dim])) is None:
        return [Padded(array, axes) for array in bound(eqn, *arrays)]
    is_padding = jnp.broadcast_to(~real, arrays[0].shape)
    _, *arrays = bound(eqn, is_padding, *arrays, num_keys=eqn.params["num_keys"] + 1)
    return [Padded(array, axes) for array in arrays]


@rule("top_k")
def top_k(padder: Padder, eqn: JaxprEqn, x: Padded) -> list[Padded]:
    dim = eqn.params.get("axis", -1) % len(x.axes)
    x, kept = padder.compact(x, [dim]), padder.bucket.compact(eqn.params["k"])
    fill = identity("max", x.array.dtype)
    if jnp.issubdtype(x.array.dtype, jnp.floating):
        fill = np.copysign(np.nan, -1)  # XLA puts it below minus infinity.
    edges = [(0, max(extent_of(kept) - n, 0) * (d == dim)) for d, n in enumerate(x.array.shape)]
    array = jnp.pad(padder.masked(x, [dim], fill), edges, constant_values=fill)
    return [x.with_axis(dim, kept, each) for each in bound(eqn, array, k=extent_of(kept))]


@rule("iota")
def iota(padder: Padder, eqn: JaxprEqn) -> Padded:
    axes, dim = tuple(map(padder.bucket.usual, shape_of(eqn))), eqn.params["dimension"]
    index = along(padder.indices(axes[dim]).astype(eqn.params["dtype"]), dim, len(axes))
    return Padded(jnp.broadcast_to(index, list(map(extent_of, axes))), axes, len(axes) == 1)


@rule("iota_2x32_shape")
def counters(padder: Padder, eqn: JaxprEqn) -> list[Padded]:
    """Random numbers follow the true index of each element."""
    axes = tuple(map(padder.bucket.usual, shape_of(eqn)))
    index = padder.flat_indices(axes, np.uint64)
    return [Padded(half.astype(np.uint32), axes) for half in (index >> 32, index)]


@rule("random_bits")
def random_bits(padder: Padder, eqn: JaxprEqn, key: Padded) -> list[Padded]:
    if key.axes:
        raise NoRuleError("Only a single key can draw numbers of a dynamic size.")
    generator, words = key.array.dtype._impl, jax.random.key_data(key.array)
    width, shape = eqn.params["bit_width"], eqn.params["shape"]
    drawing = jax.make_jaxpr(lambda words: generator.random_bits(words, width, shape))(words)
    return evaluate(padder, drawing, [plain(words)])
