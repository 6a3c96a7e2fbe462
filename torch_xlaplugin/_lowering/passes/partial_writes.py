"""Keeps a write to a small part of an input, such as a decoder's cache, in place.

After a late check, its `Restore` node would choose between two whole storages, which takes a copy.
Instead a failed check stops the write, which then puts back the values that it finds.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.ir import checks, storage
from torch_xlaplugin._lowering.ir.call import Call, Scalars
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph, Node

_BY_INDEX = "aten::index_copy_", "aten::index_put_", "aten::_index_put_impl_"
_MIN_ELEMENTS = 1 << 12
_MIN_RATIO = 8


def _is_partial(node: Node) -> bool:
    """Whether the node copies its last operand into a small part of its first, a graph input."""
    call = node.call
    if isinstance(call, Call):
        if call.name not in _BY_INDEX or call.scalars or not call.has_all_operands:
            return False
        has_mask = any(not jnp.issubdtype(x.dtype, jnp.signedinteger) for x in call.operands[1:-1])
        accumulates = call.arguments[3] is True
        if has_mask or accumulates or 0 not in call.reads or _is_broadcast(call):
            return False
    elif (
        not isinstance(call, storage.Access)
        or call.name != "xla::write_view"
        or call.conj
        or call.neg
    ):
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


def stops(nodes: Sequence[Node]) -> tuple[dict[int, list[int]], dict[int, int]]:
    """Maps the result of each write that can be stopped to the flags of other nodes that stop it.

    Also maps the result of each `Restore` that is then needless to that of its write.
    """
    makers = {value: node for node in nodes for value in node.results}
    flags: dict[int, list[int]] = {}
    needless: dict[int, int] = {}
    for restore in (node for node in nodes if isinstance(node.call, storage.Restore)):
        failed, earlier, written = restore.operands
        node = makers.get(written)
        if not (node and _is_partial(node) and node.operands[0] == earlier):
            continue
        joining = makers.get(failed)
        parts = joining.operands if joining and isinstance(joining.call, storage.Either) else []
        flags[written] = [flag for flag in parts or [failed] if flag not in node.results]
        needless[restore.results[0]] = written
    return flags, needless


def _overwritten(node: Node, operands: Sequence[Array], scalars: Scalars) -> Array:
    """The elements that the node would overwrite, in the shape of its values."""
    call, whole = node.call, operands[0]
    if isinstance(call, storage.Access):
        return dataclasses.replace(call, kind=storage.READ).emit([whole], scalars)[0][0]
    assert isinstance(call, Call)
    where = call.arguments[1]
    wraps = isinstance(where, list)
    indices = where if wraps else [None] * (where % whole.ndim) + [call.arguments[2]]
    with checks.collecting():  # The write makes the same checks.
        subscript = [
            checks.checked_index(operands[x.index], size, wrap=wraps) if x else slice(None)
            for x, size in zip(indices, whole.shape, strict=False)
        ]
    return whole[*subscript].reshape(operands[-1].shape)


def _emit(node: Node, operands: Sequence[Array], scalars: Scalars) -> Emitted:
    """`operands` ends with the flags that stop the write. Its own failed checks stop it too."""
    own, flags = operands[: len(node.operands)], operands[len(node.operands) :]
    (_, *own_flag), failed = node.call.emit(own, scalars)
    stopped = jnp.stack([*flags, *own_flag]).any()
    chosen = lax.select(stopped, _overwritten(node, own, scalars), own[-1])
    (written, *_), _ = node.call.emit([*own[:-1], chosen], scalars)
    return [written, *own_flag], failed


def stop_partial_writes(graph: Graph) -> Graph:
    flags, needless = stops(graph.nodes)
    nodes = []
    for node in graph.nodes:
        if not flags.keys().isdisjoint(node.results):
            operands = [*node.operands, *flags[node.results[0]]]
            node = node.emitted_by(functools.partial(_emit, node))._replace(operands=operands)
        if needless.keys().isdisjoint(node.results):
            nodes.append(node.reading(needless))
    return graph.with_nodes(nodes, needless)
