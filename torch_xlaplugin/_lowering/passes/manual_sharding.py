"""Runs on each device by itself the nodes that follow `enable_manual_sharding`.

XLA is told that a shard is replicated. Its partitioner might then share out work that it takes to
be the same on all devices, so each node that reads a shard is hidden from it.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.call import Call, Scalars
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph, Node


def _emit(
    node: Node, factors: Sequence[int], operands: Sequence[Array], scalars: Scalars
) -> Emitted:
    def alone(*operands: Array) -> Emitted:
        results, flags = node.call.emit(operands, scalars)
        axes = sharding.axis_names(factors)
        return results, [lax.pmax(flag.astype(jnp.int32), axes) > 0 for flag in flags]

    return sharding.on_each_device(alone, factors)(*operands)


def isolate_manual_sharding(graph: Graph) -> Graph:
    nodes = []
    shards: dict[int, Sequence[int]] = {}  # Maps each shard to the factors of its mesh.
    for node in graph.nodes:
        factors = next((shards[value] for value in node.operands if value in shards), None)
        if node.call.name == "xlaplugin::to_shard":
            assert isinstance(node.call, Call)
            shards[node.results[0]] = node.call.arguments[1]
        elif node.call.name == "xlaplugin::from_shards":
            if factors is None:
                raise ValueError(
                    "disable_manual_sharding takes a tensor that is computed from one of "
                    "enable_manual_sharding, with no read or end of the step in between."
                )
            node = node.emitted_by(node.call.emit)  # A unique call stays out of loops.
        elif factors is not None:
            shards |= dict.fromkeys(node.results, factors)
            node = node.emitted_by(functools.partial(_emit, node, factors))
        nodes.append(node)
    return graph._replace(nodes=nodes)
