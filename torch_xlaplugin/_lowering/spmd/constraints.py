"""The operators that tell XLA's partitioner how a value is split, or let a device see its shard."""

import json

import torch
from jax import Array

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend.registry import lowers
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Node

_library = torch.library.Library("xlaplugin", "FRAGMENT")
for _name in "to_shard", "from_shards":
    _library.define(f"{_name}(Tensor self, int[] factors, str spec) -> Tensor")
    _C.record(f"xlaplugin::{_name}")
TO_SHARD = torch.ops.xlaplugin.to_shard.default
FROM_SHARDS = torch.ops.xlaplugin.from_shards.default
CONSTRAIN = torch.ops.xlaplugin.constrain.default


def spec_of(node: Node) -> sharding.Spec:
    """The sharding that a node of `CONSTRAIN` asks for."""
    assert isinstance(node.call, Call)
    return sharding.normalized(json.loads(node.call.arguments[-1]))


@lowers(CONSTRAIN, probe=False)
def _constrain(x: Array, factors: list[int], spec: str) -> Array:
    return sharding.constrained(x, json.loads(spec), factors)


@lowers(TO_SHARD, probe=False)
def _to_shard(x: Array, factors: list[int], spec: str) -> Array:
    ins = sharding.partition_spec(json.loads(spec))
    return sharding.on_each_device(lambda x: x, factors, ins=ins)(x)


@lowers(FROM_SHARDS, probe=False)
def _from_shards(x: Array, factors: list[int], spec: str) -> Array:
    outs = sharding.partition_spec(json.loads(spec))
    return sharding.on_each_device(lambda x: x, factors, outs=outs)(x)
