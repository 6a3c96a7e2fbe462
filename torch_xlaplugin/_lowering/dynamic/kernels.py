"""Rules for the functions that a platform may replace, so that padded arrays keep its kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.dynamic.buckets import Factor
from torch_xlaplugin._lowering.dynamic.interpreter import evaluate, rule
from torch_xlaplugin._lowering.dynamic.padded import NoRuleError, Padded, Padder, plain, resized
from torch_xlaplugin._lowering.ir.sizes import settled
from torch_xlaplugin._lowering.ops import attention, convolution, matmul, pooling
from torch_xlaplugin._lowering.ops._common import summed
from torch_xlaplugin._lowering.passes.long_chains import stored
from torch_xlaplugin._lowering.selection import Replaceable, call_of

Results = Sequence[Padded] | None  # None leaves the call to the portable lowering.
_KERNELS: dict[Replaceable, Callable[..., Results]] = {}


def _pads(*functions: Replaceable) -> Callable[[Any], Any]:
    return lambda kernel: _KERNELS.update(dict.fromkeys(functions, kernel)) or kernel


@rule("by_platform")
def by_platform(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> Sequence[Padded]:
    function, static = call_of(eqn)
    if function in _KERNELS and (
        found := _KERNELS[function](padder, function, *operands, **static)
    ):
        return found
    specs = [jax.ShapeDtypeStruct(x.shape, x.array.dtype) for x in operands]
    portable = jax.make_jaxpr(functools.partial(function.default, **static))(*specs)
    return evaluate(padder, portable, operands)


@_pads(stored, barrier)
def _unchanged(padder: Padder, function: Any, *operands: Padded) -> Results:
    arrays = jax.tree.leaves(function(*(x.array for x in operands)))
    return [Padded(array, x.axes) for array, x in zip(arrays, operands, strict=True)]


@_pads(summed)
def _sum(padder: Padder, function: Any, x: Padded, *, axes: Sequence[int]) -> Results:
    kept = tuple(axis for dim, axis in enumerate(x.axes) if dim not in axes)
    return [Padded(function(padder.masked(x, axes), axes=axes), kept)]


@_pads(matmul.wide_matmul, matmul.plain_matmul, matmul.matmul_and_term)
def _matmul(padder: Padder, function: Any, *operands: Padded, **how: Any) -> Results:
    term, rest = ([], operands) if len(operands) == 2 else ([operands[0]], operands[1:])
    a, b, *factors = rest
    if (rank := len(a.axes)) != len(b.axes) or rank == 1:
        return None
    for i, j in (*((dim, dim) for dim in range(rank - 2)), (rank - 1, rank - 2)):
        axis = max(a.axes[i], b.axes[j], key=len)
        a, b = padder.laid_out(a, i, axis), padder.laid_out(b, j, axis)
    axes = *a.axes[:-1], b.axes[-1]
    for dim in term[0].dynamic if term else ():
        term = [padder.laid_out(term[0], dim, axes[dim - len(term[0].axes)])]
    arrays = padder.masked(a, [rank - 1]), padder.masked(b, [rank - 2])
    return [
        Padded(
            function(*(x.array for x in term), *arrays, *(x.array for x in factors), **how), axes
        )
    ]


@_pads(convolution.convolve, convolution.convolve_backward)
def _convolution(padder: Padder, function: Any, *operands: Padded, **how: Any) -> Results:
    """Masked padding is like the convolution's own, and adds nothing to a weight's gradient."""
    *grad, x, weight = operands
    if weight.dynamic or 1 in x.dynamic:
        raise NoRuleError("A convolution's channels and kernel must be fixed.")
    x = padder.compact(x, space := range(2, len(x.axes)))
    forward = functools.partial(convolution.convolve.default, **how)
    true, padded = (
        jax.eval_shape(forward, jax.ShapeDtypeStruct(shape, x.array.dtype), weight.array).shape
        for shape in (x.shape, x.array.shape)
    )
    pairs = zip(true[1:], padded[1:], strict=True)
    axes = x.axes[0], *((Factor(settled(size), extent),) for size, extent in pairs)
    if grad:
        # After a stride, a size may be fixed although its operand's varies.
        array = padder.masked(padder.compact(padder.laid_out(grad[0], 0, axes[0]), space))
        for dim in space:
            array = resized(array, dim, 0, padded[dim])
        d_x, d_weight = function(array, padder.masked(x), weight.array, **how)
        return [Padded(d_x, x.axes), plain(d_weight)]
    y = Padded(function(padder.masked(x), weight.array, **how), axes)
    return [padder.like(y, [axes[0], *map(padder.bucket.compact, true[1:])])]


@_pads(pooling.max_pool_gradient)
def _pool_gradient(
    padder: Padder, function: Any, *operands: Padded, rank: int, **how: Any
) -> Results:
    """Its indices count the elements of a true plane, so only the batch may be padded."""
    if any(x.dynamic != [0] or len(x.axes) == rank for x in operands):
        return None
    grad, x, where = padder.aligned(operands)
    return [Padded(function(grad.array, x.array, padder.masked(where), rank=rank, **how), x.axes)]


@_pads(attention.attend, attention.attend_backward)
def _attention(
    padder: Padder, function: Any, *operands: Padded, how: attention.Attention
) -> Results:
    """Padded keys are hidden by the mask. Padded queries are zeros, with gradients of zero."""
    is_forward = function is attention.attend
    first, seed = (0, 3) if is_forward else (1, 6)
    q, k = (padder.compact(x, range(4)) for x in operands[first : first + 2])
    k = padder.laid_out(k, 0, q.axes[0])
    if {1, 3} & {*q.dynamic, *k.dynamic}:
        return None
    is_key = [first < index <= first + 2 for index in range(seed)]
    arrays = [
        padder.masked(padder.like(x, (k if is_so else q).axes[: len(x.axes)]))
        for x, is_so in zip(operands, is_key, strict=False)
    ]
    scores, masks = (*q.axes[:3], k.axes[2]), []
    for mask in operands[seed + 1 :]:
        for dim in mask.dynamic:
            mask = padder.laid_out(mask, dim, scores[dim])
        masks.append(padder.masked(mask))
    real = padder.is_real(scores, [3])
    # A causal query sees no key after its own position, and so no padding.
    if real is not None and not (how.causal and q.shape[2] == k.shape[2]):
        if how.causal:
            real &= jnp.tri(q.array.shape[2], k.array.shape[2], dtype=bool)
        bias = masks[0] if masks else jnp.zeros((), q.array.dtype)
        masks, how = [jnp.where(real, bias, -np.inf)], how._replace(causal=False)
    start = operands[seed].array
    if how.dropout:
        lengths = (padder.value(x.shape[2], np.int64) for x in (q, k))
        start = jnp.stack([start, *lengths])
    results = function(*arrays, start, *masks, how=how)
    axes = [q.axes, q.axes[:3]] if is_forward else [q.axes, k.axes, k.axes, scores]
    return list(map(Padded, results, axes))
