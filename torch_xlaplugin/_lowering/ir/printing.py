"""The parts of a graph as people read them."""

from collections.abc import Sequence

import numpy as np
from jax import ShapeDtypeStruct

from torch_xlaplugin._base import call_sites
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Graph, Node
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.specs import Argument, Number, Operand


def node_sites(graph: RecordedGraph, sites: Sequence[int]) -> list[call_sites.Site]:
    """A view is recorded without a site, and takes that of a neighbour."""
    sites, makers = list(sites), graph.makers
    for index, node in enumerate(graph.nodes):
        if not sites[index] and len(node.operands) == 2 and node.operands[1] >= 0:
            sites[index] = sites[makers[node.operands[1]]]  # A write takes its source's site.
    for index in reversed(range(len(sites))):
        for value in graph.nodes[index].operands:
            if value >= 0:
                sites[makers[value]] = sites[makers[value]] or sites[index]
    decoded = {site: call_sites.decode(site) for site in set(sites)}
    return [decoded[site] for site in sites]


def type_of(spec: ShapeDtypeStruct) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def value_name(value: int) -> str:
    return f"%{value}" if value >= 0 else f"%input{~value}"


def arguments_of(node: Node, constants: Sequence[object] | None = None) -> str:
    """Without `constants`, only what is part of the operator's signature."""
    if not isinstance(node.call, Call):
        if constants is None:
            return ""
        offsets = [f"offset={offset}" for offset in constants[node.scalars]]
        return ", ".join([*map(value_name, node.operands), *offsets])
    values = dict(zip(node.call.reads, node.operands, strict=True))

    def show(item: Argument) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(show, item))}]"
        if isinstance(item, Operand):
            is_edge = constants is not None and item.index in values
            return value_name(values[item.index]) if is_edge else type_of(item.spec)
        if isinstance(item, Number):
            if item.index is None:
                return repr(item.value)
            kind = type(item.value).__name__
            return kind if constants is None else str(constants[node.scalars][item.index])
        return repr(item)

    return ", ".join(map(show, node.call.arguments))


def node_text(node: Node, constants: Sequence[object]) -> str:
    pairs = zip(node.results, node.call.results, strict=True)
    results = ", ".join(f"{value_name(value)}: {type_of(spec)}" for value, spec in pairs)
    return f"{results or '()'} = {node.call.name}({arguments_of(node, constants)})"


def graph_text(graph: Graph) -> str:
    constants = [x if isinstance(x, np.generic) else "variable" for x in graph.scalars]
    lines = [node_text(node, constants) for node in graph.nodes]
    return "\n".join([*lines, f"return {', '.join(map(value_name, graph.outputs))}\n"])
