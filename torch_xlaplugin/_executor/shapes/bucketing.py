"""Chooses the bucket for a graph, and says which runs may use it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xlaplugin._base import call_sites
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.dynamic.buckets import Bucket, Relations, Values, rounded_up
from torch_xlaplugin._lowering.dynamic.graphs import PaddedGraph
from torch_xlaplugin._lowering.dynamic.templates import Sample, Template
from torch_xlaplugin._lowering.ir.printing import node_sites
from torch_xlaplugin._lowering.ir.sizes import Size, varies
from torch_xlaplugin._runtime import client

# A compile costs as much as thousands of small steps, so a size is padded up to the greatest of
# these that adds little work: this share of the step's, or too little to matter at all.
_FLOORS = 1024, 512, 256, 128, 64, 32, 16
_CHEAP_SHARE = 1 / 8
# Work is always estimated as the time that the host would need for it.
CHEAP_NS_ON_THE_HOST, CHEAP_NS_ON_AN_ACCELERATOR = 500_000, 5_000_000

# Up to this multiple of a run's work, a bucket is as good for it as its own.
_MAX_WORK = 4 / 3
# A size that no bucket fits may be an outlier. It gets a coarse bucket, which will fit more sizes,
# if it would take this many runs for the further padding to cost as much as a compile.
_RUNS_FOR_COARSE = 64

_numbers = itertools.count()


def cheap_ns() -> int:
    return CHEAP_NS_ON_THE_HOST if client.platform().is_host else CHEAP_NS_ON_AN_ACCELERATOR


class Root(NamedTuple):
    """A size that varies, and from which others may follow."""

    register: int
    extent: int
    text: str
    line: call_sites.Line


def _shapes(call: Any) -> list[tuple[Any, ...]]:
    return [spec.shape for spec in (*call.operands, *call.results)]


def _root(template: Template, size: Size, extent: int, sites: Sequence[call_sites.Site]) -> Root:
    """It is named after the first tensor that has it."""
    index, shape = next(
        (index, shape)
        for index, dynamic in template.dynamic.items()
        for shape in _shapes(dynamic.call)
        if any(varies(n) and n.values == size.values for n in shape)
    )
    names = (str(n) if not varies(n) else "N" if n.values == size.values else "?" for n in shape)
    return Root(size.register, extent, f"N in [{', '.join(names)}]", sites[index].line)


class Bucketed:
    """The padded graph of one bucket."""

    def __init__(
        self, template: Template, launch: _C.Launch, cheap_ns: int, compile_ns: float
    ) -> None:
        """`compile_ns` is the cost of a compile if the bucket may be coarse, and otherwise 0."""
        self.key = f"bucket {next(_numbers)}".encode()  # In the cache of programs.
        self._cheap_ns = cheap_ns
        self.has_failed = False  # Its program did not compile, or did not fit the memory.
        works = dict.fromkeys(map(id, template.dynamic.values()), 0)
        for index, dynamic in template.dynamic.items():
            works[id(dynamic)] += launch.signature(index).sized_work_ns
        shapes = {id(each): _shapes(each.call) for each in template.dynamic.values()}
        sizes = {n.values: n for own in shapes.values() for s in own for n in s if varies(n)}

        def added_ns(extents: dict[Values, int]) -> float:
            def growth(shape: tuple[Any, ...]) -> float:
                return math.prod(extents[n.values] / n.value for n in shape if varies(n))

            return sum(
                work * (max(map(growth, shapes[call]), default=1) - 1)
                for call, work in works.items()
            )

        relations, cheap = Relations(sizes), max(_CHEAP_SHARE * launch.work_ns, cheap_ns)
        floor = next((n for n in _FLOORS if added_ns(relations.extents(n)) <= cheap), 0)
        extents, coarse = relations.extents(floor), relations.extents(floor, True)
        if _RUNS_FOR_COARSE * (added_ns(coarse) - added_ns(extents)) < compile_ns:
            extents = coarse
        self.work_ns = launch.work_ns + added_ns(extents)
        sites = node_sites(template.graph, launch.sites)
        self.roots = [
            _root(template, sizes[each], extents[each], sites) for each in relations.roots
        ]
        self.graph = PaddedGraph(template, Bucket(extents), launch.paddings())
        self.padding = None if self.graph.refusals else self.graph.padding()

    def registers(self, sample: Sample) -> list[int] | None:
        """The sizes of a run, or None if they do not fit."""
        registers = self.graph.template.registers(sample)
        return registers if registers is not None and self.graph.bucket.holds(registers) else None

    def waste_ns(self, registers: list[int], work_ns: int) -> float:
        """The work that a run would save in a bucket of its own."""
        is_own = all(rounded_up(registers[root.register]) == root.extent for root in self.roots)
        is_near = self.work_ns <= _MAX_WORK * work_ns + self._cheap_ns
        return 0 if is_own or is_near else self.work_ns - work_ns


class Route(NamedTuple):
    """How a launch is to run."""

    bucket: Bucketed | None = None
    registers: Sequence[int] = ()  # The value of each of its template's sizes.
    is_piece: bool = False
    refusal: str = ""  # Why it has no bucket, although its sizes vary.


DIRECT = Route()
