"""Collectives between processes that each run a program of their own.

Ranks cut their steps at different points and bake in different numbers, so XLA must not drop,
merge or reorder a collective on the strength of what surrounds it: the other ranks would pair it
with the wrong one. A token prevents that. It is always 0, which XLA cannot know. Each payload
depends on the token, and the token on the last result. Payloads are flat, which fixes their layout.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from torch_xlaplugin._base.extension import _C  # noqa: F401 (defines the operator)
from torch_xlaplugin._lowering.frontend.registry import lowers
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Node
from torch_xlaplugin._lowering.ir.storage import bitcast

COLLECTIVE = torch.ops.xlaplugin.collective.default
AXIS = "ranks"

_NATIVE_REDUCTIONS = {"sum": lax.psum, "min": lax.pmin, "max": lax.pmax}
_REDUCTIONS = {
    "mul": jnp.multiply,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


def _bits(x: Array) -> Array:
    return bitcast(x, np.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")).ravel()


class _Group:
    """Operations on flat arrays. Ranks outside the group need not take part."""

    def __init__(self, ranks: int, members: Sequence[int], token: Array) -> None:
        self.size = len(members)
        self.token = token
        self._members = list(members)
        # XLA wants every rank in some group, and for most collectives groups of one size.
        others = [rank for rank in range(ranks) if rank not in members]
        chunks = (others[i : i + self.size] for i in range(0, len(others), self.size))
        self._groups = [self._members, *chunks]
        self._is_even = ranks % self.size == 0
        self._rank = lax.axis_index(AXIS)
        self._position = jnp.argmax(jnp.asarray(self._members) == self._rank)

    def _ordered(self, collective: Callable[..., Array], x: Array, **options: object) -> Array:
        never = self.token == self._rank + 1
        payload = jnp.where(never, self.token.astype(x.dtype), x)
        result = collective(payload, AXIS, axis_index_groups=self._groups, **options)
        self.token = jnp.where(never, (result[0] == 0).astype(self.token.dtype), self.token)
        return result

    def _from_one(self, x: Array, is_source: Array) -> Array:
        """Sums bits that are zero except at the source. A float sum would lose -0 and denormals."""
        total = self._ordered(lax.psum, jnp.where(is_source, _bits(x), 0).ravel())
        return bitcast(total, x.dtype)

    def broadcast(self, x: Array, root: int) -> Array:
        return self._from_one(x, self._rank == root)

    def gather(self, x: Array) -> Array:
        """One row from each member."""
        if self._is_even:
            return self._ordered(lax.all_gather, x, tiled=True).reshape(self.size, -1)
        is_own_row = jnp.arange(self.size)[:, None] == self._position
        return self._from_one(x, is_own_row).reshape(self.size, -1)

    def reduce(self, x: Array, kind: str) -> Array:
        if kind in _NATIVE_REDUCTIONS:
            return self._ordered(_NATIVE_REDUCTIONS[kind], x)
        return functools.reduce(_REDUCTIONS[kind], self.gather(x))

    def reduce_scatter(self, x: Array, kind: str) -> Array:
        if self._is_even and kind == "sum":
            return self._ordered(lax.psum_scatter, x, tiled=True)
        return self.reduce(x, kind).reshape(self.size, -1)[self._position]

    def all_to_all(self, x: Array) -> Array:
        if self._is_even:
            return self._ordered(lax.all_to_all, x, split_axis=0, concat_axis=0, tiled=True)
        return self.gather(x).reshape(self.size, self.size, -1)[:, self._position]

    def permute(self, x: Array, peers: Sequence[int]) -> Array:
        pairs = list(zip(peers[::2], peers[1::2], strict=True))
        return self._ordered(lambda x, axis, **_: lax.ppermute(x, axis, pairs), x)


def _apply(group: _Group, kind: str, peers: Sequence[int], tensors: list[Array]) -> list[Array]:
    """`tensors` share a dtype, and travel as one message. Only some kinds take several."""
    kind, _, reduction = kind.partition(":")
    dtype = tensors[0].dtype
    if dtype == jnp.bool and reduction == "sum":
        reduction = "max"
    # XLA passes narrow floats through float32, which rewrites NaNs, so they move as integers.
    as_bits = dtype == jnp.bool or not reduction
    pieces = [_bits(tensor) if as_bits else tensor.ravel() for tensor in tensors]
    flat = jnp.concatenate(pieces)
    shapes = [tensor.shape for tensor in tensors]
    if kind == "all_gather":
        results, shapes = [group.gather(flat)], [(group.size, *shapes[0])]
    elif kind == "reduce_scatter":
        results, shapes = [group.reduce_scatter(flat, reduction)], [shapes[0][1:]]
    elif kind == "all_to_all":
        results = [group.all_to_all(flat)]
    elif kind == "permute":
        results = [group.permute(flat, peers)]
    else:
        whole = group.reduce(flat, reduction) if reduction else group.broadcast(flat, *peers)
        results = jnp.split(whole, np.cumsum([piece.size for piece in pieces])[:-1])
    return [bitcast(r, dtype).reshape(shape) for r, shape in zip(results, shapes, strict=True)]


def described(node: Node) -> tuple[tuple[int, ...], str]:
    """The ranks of a collective node, and a description on which they all have to agree."""
    assert isinstance(node.call, Call)
    _, tensors, kind, _, members, peers = node.call.arguments
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in tensors:
        sizes[str(tensor.dtype).removeprefix("torch.")] += math.prod(tensor.shape)
    what = " and ".join(f"{sizes[dtype]:,} {dtype}" for dtype in sorted(sizes))
    if kind == "broadcast":
        return tuple(members), f"{what} from rank {peers[0]}"
    pairs = sorted(zip(peers[::2], peers[1::2], strict=True))
    route = f" along {pairs}" if pairs else ""
    return tuple(members), f"{kind.replace(':', ' by ')} of {what}{route}"


def bytes_sent(node: Node) -> int:
    """The bytes that each member sends, assuming a ring algorithm."""
    assert isinstance(node.call, Call)
    _, tensors, kind, _, members, _ = node.call.arguments
    size, others = sum(math.prod(x.shape) * x.dtype.itemsize for x in tensors), len(members) - 1
    if kind == "permute":
        return size
    shares = {"all_gather": len(members), "reduce_scatter": 1, "all_to_all": 1}
    return size * shares.get(kind.partition(":")[0], 2) * others // len(members)


@lowers(COLLECTIVE, probe=False)
def collective(
    token: Array, tensors: list[Array], kind: str, ranks: int, members: list[int], peers: list[int]
) -> tuple[list[Array], Array]:
    def on_each_rank(token: Array, tensors: list[Array]) -> tuple[list[Array], Array]:
        group = _Group(ranks, members, token)
        results: dict[int, Array] = {}
        ordered = sorted(range(len(tensors)), key=lambda index: tensors[index].dtype.name)
        for _, same in itertools.groupby(ordered, key=lambda index: tensors[index].dtype):
            indices = list(same)
            found = _apply(group, kind, peers, [tensors[index] for index in indices])
            results |= dict(zip(indices, found, strict=True))
        return [results[index] for index in range(len(tensors))], group.token

    # To XLA the values around this are replicated, so it runs the rest of the program locally.
    local = PartitionSpec()
    mesh = AbstractMesh((ranks,), (AXIS,), (AxisType.Auto,))
    run = jax.shard_map(on_each_rank, mesh=mesh, in_specs=local, out_specs=local, check_vma=False)
    return run(token, tensors)
