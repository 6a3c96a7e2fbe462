"""Writes to a small part of an input, such as a decoder's cache, which have to be made in place.

After a late check, their `Restore` would choose between two whole storages. Instead a failed check
*stops* such a write, which then puts back the values that it finds.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering import checks, storage
from torch_xlaplugin._lowering.call import INT, Call, Scalars
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.ops import indexing, subscripts
from torch_xlaplugin._lowering.selection import replaceable

_BY_INDEX = "aten::index_copy_", "aten::index_put_", "aten::_index_put_impl_"
_MIN_ELEMENTS = 1 << 12
_MIN_RATIO = 8


def is_one(node: Node) -> bool:
    """Whether it gives its first operand, with a small part of that set to all of its last."""
    call = node.call
    if isinstance(call, Call):
        if call.name not in _BY_INDEX or call.scalars or not call.has_all_operands:
            return False
        has_mask = any(not jnp.issubdtype(x.dtype, jnp.signedinteger) for x in call.operands[1:-1])
        accumulates = call.arguments[3] is True
        if has_mask or accumulates or 0 not in call.reads or _is_broadcast(call):
            return False
    elif call.name != "xla::write_view" or call.conj or call.neg:
        return False
    whole, part = call.operands[0], call.operands[-1]
    is_small = whole.size >= max(_MIN_ELEMENTS, _MIN_RATIO * part.size)
    return is_small and whole.dtype == part.dtype and node.operands[0] < 0


def _is_broadcast(call: Call) -> bool:
    whole, where = call.operands[0], call.arguments[1]
    if not isinstance(where, list):
        return False
    given = {axis: index.shape for axis, index in enumerate(where) if index is not None}
    kept = (size for axis, size in enumerate(whole.shape) if axis not in given)
    return math.prod([*jnp.broadcast_shapes(*given.values()), *kept]) != call.operands[-1].size


def stops(nodes: Sequence[Node]) -> tuple[dict[int, list[int]], set[int]]:
    """By the number of each write that can be stopped, the flags that stop it, other than its own.

    And the results of the `Restore` nodes that are then needless.
    """
    makers = {value: node for node in nodes for value in node.results}
    flags: dict[int, list[int]] = {}
    needless: set[int] = set()
    for restore in (node for node in nodes if isinstance(node.call, storage.Restore)):
        failed, earlier, written = restore.operands
        if not ((node := makers.get(written)) and is_one(node) and node.operands[0] == earlier):
            continue
        joining = makers.get(failed)
        parts = joining.operands if joining and isinstance(joining.call, storage.Either) else []
        flags[node.number] = [flag for flag in parts or [failed] if flag not in node.results]
        needless.update(restore.results)
    return flags, needless


def _part_of(whole: Array, node: Node, operands: Sequence[Array], scalars: Scalars) -> Array:
    """The elements that the node would overwrite, in the shape of its values."""
    call = node.call
    if not isinstance(call, Call):
        if whole.dtype == INT:
            view, base = (dataclasses.replace(x, dtype=torch.int64) for x in (call.view, call.base))
            call = dataclasses.replace(call, view=view, base=base)
        return dataclasses.replace(call, kind=storage.READ).emit([whole], scalars)[0][0]
    where = call.arguments[1]
    with checks.collecting():  # The write makes the same.
        if isinstance(where, list):
            part = subscripts.index(whole, [x and operands[x.index] for x in where])
        else:
            part = indexing.index_select(whole, where, operands[1])
    return part.reshape(operands[-1].shape)


@replaceable
def put(written: Array, x: Array, places: Array, values: Array, stopped: Array) -> Array:
    """`written`, which is `x` with `values` at these flat `places`, or as it was if `stopped`."""
    return written


def emit(
    node: Node,
    operands: Sequence[Array],
    scalars: Scalars,
    flags: Sequence[Array] | None,
) -> tuple[list[Array], list[Array]]:
    """As `node.call.emit`. Unless `flags` is None, each of them stops it, as its own checks do."""
    whole, *where, values = operands
    (written, *own_flag), failed = node.call.emit(operands, scalars)
    stopped = jnp.zeros((), bool)
    if flags is not None:
        stopped = jnp.stack([*flags, *own_flag]).any()
        chosen = lax.select(stopped, _part_of(whole, node, operands, scalars), values)
        (written, *_), _ = node.call.emit([whole, *where, chosen], scalars)
    places = _part_of(lax.iota(INT, whole.size).reshape(whole.shape), node, operands, scalars)
    return [put(written, whole, places, values, stopped), *own_flag], failed
