"""Merges equal views that many iterations take, which hoists them out of the loop."""

import collections

import numpy as np

from torch_xlaplugin._lowering.ir.graph import Graph
from torch_xlaplugin._lowering.ir.storage import Access
from torch_xlaplugin._lowering.passes.loops import MIN_ITERATIONS


def merge_repeated_views(graph: Graph) -> Graph:
    reads = collections.defaultdict(list)
    for node in graph.nodes:
        offsets = graph.scalars[node.scalars]
        if isinstance(node.call, Access) and all(isinstance(n, np.generic) for n in offsets):
            reads[id(node.call), *node.operands, *offsets].append(node.results[0])
    repeated = (values for values in reads.values() if len(values) >= MIN_ITERATIONS)
    same = {value: first for first, *others in repeated for value in others}
    kept = (node for node in graph.nodes if same.keys().isdisjoint(node.results))
    return graph.with_nodes([node.reading(same) for node in kept], same)
