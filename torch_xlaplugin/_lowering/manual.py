"""Parts of a sharded program in which each device works on its own shard.

As with collectives, XLA is told that such a value is replicated. Each node that reads one is kept
from the partitioner, which might share out work that it takes to be the same on all devices.
"""

import json
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import sharding
from torch_xlaplugin._lowering.call import Call
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.registry import lowers

_library = torch.library.Library("xlaplugin", "FRAGMENT")
for _name in "to_shard", "from_shards":
    _library.define(f"{_name}(Tensor self, int[] factors, str spec) -> Tensor")
    _C.record(f"xlaplugin::{_name}")
TO_SHARD, FROM_SHARDS = (
    torch.ops.xlaplugin.to_shard.default,
    torch.ops.xlaplugin.from_shards.default,
)


@lowers(TO_SHARD, probe=False)
def _to_shard(x: Array, factors: list[int], spec: str) -> Array:
    return sharding.on_each_device(
        lambda x: x, factors, ins=sharding.partition_spec(json.loads(spec))
    )(x)


@lowers(FROM_SHARDS, probe=False)
def _from_shards(x: Array, factors: list[int], spec: str) -> Array:
    return sharding.on_each_device(
        lambda x: x, factors, outs=sharding.partition_spec(json.loads(spec))
    )(x)


def readers(nodes: Sequence[Node]) -> dict[int, Sequence[int]]:
    """By their numbers, the nodes that read a shard, each with the factors of the mesh."""
    shards: dict[int, Sequence[int]] = {}
    found = {}
    for node in nodes:
        factors = next((shards[value] for value in node.operands if value in shards), None)
        if node.call.name == TO_SHARD.name():
            assert isinstance(node.call, Call)
            shards[node.results[0]] = node.call.arguments[1]
        elif node.call.name == FROM_SHARDS.name():
            if factors is None:
                raise ValueError(
                    "disable_manual_sharding takes a tensor that is computed from one of "
                    "enable_manual_sharding, with no read or end of the step in between."
                )
        elif factors is not None:
            found[node.number] = factors
            shards |= dict.fromkeys(node.results, factors)
    return found


def emit(node: Node, factors: Sequence[int], operands: Sequence[Array], scalars: Any) -> Any:
    def alone(*operands: Array) -> Any:
        results, flags = node.call.emit(operands, scalars)
        axes = sharding.axis_names(factors)
        return results, [lax.pmax(flag.astype(jnp.int32), axes) > 0 for flag in flags]

    return sharding.on_each_device(alone, factors)(*operands)
