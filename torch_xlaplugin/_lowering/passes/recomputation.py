"""Makes a step fit a budget by computing activations again, or by keeping them on the host.

`evictions.py` decides which. XLA would merge a repeated node with its original, or run it early, so
its operands pass a barrier together with the result of the matmul before it.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.ir import work
from torch_xlaplugin._lowering.ir.call import INT, Call, Scalars
from torch_xlaplugin._lowering.ir.graph import Emitted, Graph, Inserted, Node, specs_of
from torch_xlaplugin._lowering.passes.evictions import OPERATIONS_A_BYTE, Entry, Simulation, Task
from torch_xlaplugin._lowering.selection import replaceable

HOST_MEMORY = "pinned_host"  # As JAX names that kind of memory.

_VIEW = "xla::read_view"
# Other operators may communicate, or run a user's code.
_PURE = re.compile(r"aten::.*|xla::.*|xlaplugin::(constrain|barrier)")
_ZERO = ShapeDtypeStruct((), INT)


@replaceable
def moved(x: Array, *, memory: str) -> Array:
    """`x` in `HOST_MEMORY` or in "device". Only an accelerator has two."""
    return x


class Plan(NamedTuple):
    graph: Graph
    peak: int  # The bytes of temporaries that are expected. XLA's own count differs.
    added_arithmetic: float  # As a share of the step's own.
    host_bytes: int


def _without_regions(graph: Graph) -> Graph:
    """The forward pass of a `torch.compile` region is one node, which could only repeat whole."""
    nodes, scalars, unused = list[Node](), list(graph.scalars), graph.unused_values()
    renamed: dict[int, int] = {}
    for node in (node.reading(renamed) for node in graph.nodes):
        if isinstance(node.call, Call) and node.call.name == "xlaplugin::region":
            inner, results = cast(Any, node.call.body).inlined(node, scalars, unused)
            nodes += inner
            renamed |= zip(node.results, results, strict=True)
        else:
            nodes.append(node)
    return graph.with_nodes(nodes, renamed)._replace(scalars=scalars)


def _repeat(call: Any, operands: Sequence[Array], scalars: Scalars) -> Emitted:
    """An opaque zero changes no seed, but keeps XLA from storing the first random numbers."""
    if call.random:
        *operands, zero = operands
        scalars = [*scalars[:-1], jnp.asarray(scalars[-1]) + zero]
    return call.emit(operands, scalars)[0], []


def _barrier(operands: Sequence[Array], _: Scalars) -> Emitted:
    return barrier(*operands, jnp.zeros((), INT)), []


def _is_leaving(entry: Entry) -> bool:
    """Whether it copies a value to the host, where its number is negative."""
    return any(value < 0 for value in entry.made)


class _Step:
    """A graph's nodes but for its views, which take no memory and are made where they are read."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.specs = graph, specs_of(graph.nodes)
        self.views = {node.results[0]: node for node in graph.nodes if node.call.name == _VIEW}
        self.nodes = [node for node in graph.nodes if node.call.name != _VIEW]

    def bases(self, values: Sequence[int]) -> list[int]:
        """The values that own the memory of these."""
        owners = (self.bases(self.views[v].operands)[0] if v in self.views else v for v in values)
        return list(dict.fromkeys(owners))

    def task(self, node: Node) -> Task:
        is_pure, matmul = bool(_PURE.fullmatch(node.call.name)), 2 * work.multiply_adds(node)
        cost = matmul + OPERATIONS_A_BYTE * sum(map(work.bytes_of, node.call.results))
        operands = [value for value in self.bases(node.operands) if value >= 0]
        return Task(operands, node.results, cost if is_pure else None, bool(matmul) or not is_pure)


class _Writer:
    """Turns a schedule into nodes. A value gets a new number each time that it is made."""

    def __init__(self, step: _Step, tasks: Sequence[Task]) -> None:
        self._step, self._tasks, self._unused = step, tasks, step.graph.unused_values()
        self._names: dict[int, int] = {}
        self._views: dict[tuple[int, int], int] = {}
        # Copies to the host pass the next barrier, or XLA would make them only once they are read.
        self._leaving: list[int] = []
        self.nodes: list[Node] = []

    def name(self, value: int, inputs: dict[int, int] | None = None) -> int:
        if not (view := self._step.views.get(value)):
            return (inputs or {}).get(value, self._names.get(value, value))
        if (key := (value, self.name(view.operands[0], inputs))) not in self._views:
            self._views[key] = next(self._unused)
            self.nodes.append(view._replace(operands=[key[1]], results=[self._views[key]]))
        return self._views[key]

    def _sources(self, entries: Sequence[Entry]) -> Iterator[int]:
        """What the added tasks among `entries` read from before them."""
        made: set[int] = set()
        for entry in entries:
            if entry.is_added and entry.task < len(self._step.nodes):
                reads = self._step.bases(self._step.nodes[entry.task].operands)
                yield from (value for value in reads if value >= 0 and value not in made)
                if reads and max(reads) < 0:  # A barrier may copy an input, so it takes only one.
                    yield min(reads, key=lambda value: work.bytes_of(self._step.specs[value]))
            elif entry.is_added and not _is_leaving(entry):
                yield from (
                    value for value in self._tasks[entry.task].operands if value not in made
                )
            made.update(entry.made)

    def write(self, entries: Sequence[Entry], latest: Sequence[int]) -> None:
        """The added tasks among `entries` wait for the values `latest`."""
        specs, inputs, zero = self._step.specs, dict[int, int](), -1
        if self._leaving or any(each.is_added and not _is_leaving(each) for each in entries):
            passing = list(dict.fromkeys([*self._sources(entries), *self._leaving, *latest]))
            types = [specs[value] for value in passing]
            *results, zero = (next(self._unused) for _ in range(len(passing) + 1))
            call = Inserted("xla::barrier", [*types, _ZERO], _barrier, types)
            self.nodes.append(Node(-1, call, list(map(self.name, passing)), [*results, zero]))
            for value, result in zip(passing, results, strict=True):
                (inputs if value < 0 and value not in self._names else self._names)[value] = result
        self._leaving = [entry.made[0] for entry in entries if _is_leaving(entry)]
        for entry in entries:
            node = self._node(entry)
            operands = [self.name(v, inputs if entry.is_added else None) for v in node.operands]
            names = {value: next(self._unused) for value in node.results}
            operands += [zero] * (entry.is_added and node.call.random)
            self.nodes.append(node._replace(operands=operands, results=[*names.values()]))
            self._names |= {value: names[value] for value in entry.made}

    def _node(self, entry: Entry) -> Node:
        if entry.task >= len(self._step.nodes):
            (source,), (result,), *_ = self._tasks[entry.task]
            spec = self._step.specs[result] = self._step.specs[source]
            move = functools.partial(moved, memory=HOST_MEMORY if result < 0 else "device")
            call = Inserted("xla::move", [spec], lambda x, _: ([move(*x)], []), [spec])
            return Node(-1, call, [source], [result])
        node = self._step.nodes[entry.task]
        if not entry.is_added:
            return node
        own = node.call
        emit, operands = functools.partial(_repeat, own), [*own.operands, *[_ZERO] * own.random]
        call = Inserted(own.name, own.results, emit, operands, own.computes, random=own.random)
        return node._replace(call=call)


def plan(graph: Graph) -> Plan:
    """A barrier would mix a device's own shard with global values, so those graphs stay whole."""
    if not graph.budget or any(node.call.name == "xlaplugin::to_shard" for node in graph.nodes):
        return Plan(graph, 0, 0, 0)
    step = _Step(_without_regions(graph))
    sizes = {value: work.bytes_of(spec) for value, spec in step.specs.items() if value >= 0}
    outputs = [value for value in step.bases(step.graph.outputs) if value >= 0]
    played = Simulation(list(map(step.task, step.nodes)), sizes, outputs, *graph.budget)
    added = [entry.task for entry in played.schedule if entry.is_added]
    if not added:
        return Plan(graph, played.peak, 0, 0)

    read = {*outputs, *(value for task in played.tasks for value in task.operands)}
    writer, entries, latest = _Writer(step, played.tasks), list[Entry](), list[int]()
    for entry in played.schedule:
        entries.append(entry)
        if not entry.is_added and played.tasks[entry.task].is_stored:
            writer.write(entries, latest)
            entries, latest = [], [value for value in entry.made if value in read]
    writer.write(entries, latest)
    names = list(map(writer.name, step.graph.outputs))
    costs = list(map(work.arithmetic, step.nodes))
    share = sum(costs[index] for index in added if index < len(costs)) / max(sum(costs), 1)
    fitted = step.graph._replace(nodes=writer.nodes, outputs=names, budget=None)
    return Plan(fitted, played.peak, share, played.host_bytes)


def recompute_to_fit(graph: Graph) -> Graph:
    return plan(graph).graph._replace(budget=None)
