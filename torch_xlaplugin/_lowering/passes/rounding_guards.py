"""Keeps XLA from merging the arithmetic of two operators, which would round unlike eager.

A guard goes between the result of an operator and its readers. Views in between only move values,
so the guard comes after them.
"""

import re

from jax import ShapeDtypeStruct

from torch_xlaplugin._lowering.ir import rounding
from torch_xlaplugin._lowering.ir.graph import Graph, Inserted, Node
from torch_xlaplugin._lowering.selection import are_fixed

MAX_SMALL_SUM = 1 << 14  # XLA:CPU stores the operand of a larger sum before it sums.

# XLA rewrites nothing across the edge of a library's kernel or of a loop.
_OPAQUE_RESULTS = re.compile(
    r"aten::(b?mm|convolution(_backward)?|_scaled_dot_product_.*)|xla::loop"
)
OPAQUE_OPERANDS = re.compile(rf"{_OPAQUE_RESULTS.pattern}|aten::(addmm|baddbmm)")


def _needs_guards(node: Node) -> bool:
    call = node.call
    if call.name == "aten::sum" and call.operands and call.results and are_fixed(*call.operands):
        # A large sum's operand is already stored, and a guard would store it again.
        return call.operands[0].size <= max(MAX_SMALL_SUM, 32 * call.results[0].size)
    return call.computes and not OPAQUE_OPERANDS.fullmatch(call.name)


def guard_rounding(graph: Graph) -> Graph:
    nodes, unused = [], graph.unused_values()
    exposed: dict[int, ShapeDtypeStruct] = {}  # Results of arithmetic that XLA can see through.
    guarded: dict[int, int] = {}
    for node in graph.nodes:
        call, reads = node.call, [value for value in node.operands if value in exposed]
        if _needs_guards(node):
            for value in reads:
                if value not in guarded and exposed[value].dtype in rounding.GUARDED:
                    guarded[value] = next(unused)
                    guard = Inserted(
                        "xla::round", [exposed[value]], lambda x, _: ([rounding.rounded(*x)], [])
                    )
                    nodes.append(Node(node.number, guard, [value], [guarded[value]]))
            node = node.reading(guarded)
        if not _OPAQUE_RESULTS.fullmatch(call.name) and (call.computes or reads):
            exposed |= zip(node.results, call.results, strict=True)
        nodes.append(node)
    return graph._replace(nodes=nodes)
