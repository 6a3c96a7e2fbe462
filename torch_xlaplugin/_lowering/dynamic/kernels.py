"""Rules for the functions that a platform may replace, so that padded arrays keep its kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.dynamic.interpreter import evaluate, rule
from torch_xlaplugin._lowering.dynamic.padded import Padded, Padder, plain
from torch_xlaplugin._lowering.ops import attention, convolution, matmul, pooling
from torch_xlaplugin._lowering.ops._common import summed
from torch_xlaplugin._lowering.passes.long_chains import stored
from torch_xlaplugin._lowering.selection import Replaceable

Results = Sequence[Padded] | None  # None leaves the call to the portable lowering.
_KERNELS: dict[Replaceable, Callable[..., Results]] = {}


def _pads(*functions: Replaceable) -> Callable[[Any], Any]:
    return lambda kernel: _KERNELS.update(dict.fromkeys(functions, kernel)) or kernel


@rule("by_platform")
def by_platform(padder: Padder, eqn: JaxprEqn, *operands: Padded) -> Sequence[Padded]:
    function, static = eqn.params["choose"].func.__self__, eqn.params["choose"].keywords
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


@_pads(convolution.convolve, convolution.convolve_backward, pooling.max_pool_gradient)
def _by_batch(padder: Padder, function: Any, *operands: Padded, **how: Any) -> Results:
    """Where only the batch is dynamic. Zeros in the padding add nothing to a weight's gradient."""
    batch = operands[0].axes[0]
    batched = operands if function is pooling.max_pool_gradient else operands[:-1]
    if any(x.dynamic != [0] * (index < len(batched)) for index, x in enumerate(operands)):
        return None
    if function is pooling.max_pool_gradient and len(operands[0].axes) == how["rank"]:
        return None
    arrays = [padder.masked(padder.laid_out(x, 0, batch)) for x in batched]
    results = function(*arrays, *(x.array for x in operands[len(batched) :]), **how)
    first, *others = map(plain, jax.tree.leaves(results))
    return [first.with_axis(0, batch, first.array), *others]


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
    axes = [q.axes, q.axes[:3]] if is_forward else [q.axes, k.axes, k.axes]
    return list(map(Padded, results, axes))
