"""Copies, barriers and joins that keep XLA:CPU's kernels few and its writes in place."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering import chains, packing, partial_writes
from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.ops import _small_tensors
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.selection import replaces

_BARRIER, _REGROUP, _PUT = map(kernels.handler, ("barrier", "regroup", "put"))

_MIN_PIECES = 4


@replaces(barrier, "cpu", "opaque_barrier")
def _opaque(*arrays: Array) -> Sequence[Array]:
    specs = [ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    aliases = {index: index for index in range(len(arrays))}
    return jax.ffi.ffi_call(_BARRIER, specs, input_output_aliases=aliases)(*arrays)


@replaces(packing.split, "cpu", "packed_copies", when=lambda x, shapes: len(shapes) >= _MIN_PIECES)
def _split(x: Array, *, shapes: Sequence[Sequence[int]]) -> Sequence[Array]:
    """A slice would be fused into its reader, offset and all.

    This keeps the readers' kernels equal, and XLA compiles equal kernels once.
    """
    return jax.ffi.ffi_call(_REGROUP, [ShapeDtypeStruct(shape, x.dtype) for shape in shapes])(x)


@replaces(packing.join, "cpu", "packed_copies", when=lambda *arrays: len(arrays) >= _MIN_PIECES)
def _join(*arrays: Array) -> Array:
    like = ShapeDtypeStruct([sum(x.size for x in arrays)], arrays[0].dtype)
    return jax.ffi.ffi_call(_REGROUP, like)(*arrays)


@replaces(partial_writes.put, "cpu", "in_place_write")
def _put(written: Array, x: Array, *rest: Array) -> Array:
    like = ShapeDtypeStruct(x.shape, x.dtype)
    return jax.ffi.ffi_call(_PUT, like, input_output_aliases={0: 0})(x, *rest)


@replaces(chains.stored, "cpu", "stored_chains")
def _stored(x: Array) -> Array:
    """The division stays because of `arithmetic_guards.RULES`."""
    return lax.div(x, jnp.ones_like(x))


@replaces(_small_tensors.on_each, "cpu", "joined_parameters")
def _joined(*operands: Array, function: _small_tensors.Function, tree: Any) -> list[Array]:
    """XLA:CPU makes a kernel for each result. Joined end to end, small tensors share theirs.

    That shortens the compile and shrinks the program. A GPU would need more kernels to part them.
    """
    items, shared = jax.tree.unflatten(tree, operands)
    shapes = [item.tensors[0].shape for item in items]
    owners = np.arange(len(items), dtype=np.min_scalar_type(len(items)))
    owners = owners.repeat([item.tensors[0].size for item in items])
    tensors, numbers = (
        [packing.join(*column) for column in zip(*rows, strict=True)]
        for rows in zip(*items, strict=True)
    )
    results = function(tensors, [each[owners] for each in numbers], shared)
    parts = (packing.split(result, shapes=shapes) for result in results)
    return list(itertools.chain(*zip(*parts, strict=True)))
