"""What `explain` and a dry run say of changing shapes."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile.programs import Program
from torch_xlaplugin._executor.compile.recompiles import Change, Recompiles
from torch_xlaplugin._executor.costs import cost_ns
from torch_xlaplugin._executor.shapes.bucketing import CHEAP_NS_ON_AN_ACCELERATOR, Route
from torch_xlaplugin._executor.shapes.routing import Router
from torch_xlaplugin._lowering.ir.printing import node_sites
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph

Row = dict[str, Any]

# A first step and a second may differ from the rest.
_RECURRING = 3


@dataclasses.dataclass
class _Seen:
    values: set[int] = dataclasses.field(default_factory=set)
    extents: set[int] = dataclasses.field(default_factory=set)
    padding_ns: float = 0


class Summary:
    def __init__(self) -> None:
        self._sizes: dict[tuple[str, str], _Seen] = {}
        self._recompiles: Counter[tuple[str, str]] = Counter()
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._work_ns = self._padding_ns = 0.0
        self._causes: dict[tuple[str, str], str] = {}

    def add_run(self, launch: _C.Launch, route: Route) -> None:
        self._work_ns += launch.work_ns
        if not (bucket := route.bucket):
            return
        padding_ns = max(bucket.work_ns - launch.work_ns, 0)
        self._padding_ns += padding_ns
        for root in bucket.roots:
            seen = self._sizes.setdefault((root.text, str(root.line)), _Seen())
            seen.values.add(route.registers[root.register])
            seen.extents.add(root.extent)
            seen.padding_ns += padding_ns

    def add_program(self, program: Program) -> None:
        if program not in self._programs:
            self._programs.add(program)
            self._add_compile(program.route, program.change)

    def _add_compile(self, route: Route, change: Change | None) -> None:
        if change and not route.bucket:
            self._recompiles[key := (str(change.line), route.refusal or change.kind)] += 1
            self._causes[key] = route.refusal or change.text

    def padding(self) -> float:
        """The estimated share of all the runs' work that has gone into padding."""
        return self._padding_ns / (self._work_ns + self._padding_ns or 1)

    def sizes(self) -> list[Row]:
        """`padding` is the share of all the work that has gone into padding where a size varies."""
        total = self._work_ns + self._padding_ns or 1
        return [
            {"size": text, "line": line, "least": min(seen.values), "greatest": max(seen.values)}
            | {"buckets": sorted(seen.extents), "padding": seen.padding_ns / total}
            for (text, line), seen in self._sizes.items()
        ]

    def recompiles(self) -> list[Row]:
        """What buckets have not kept from compiling again and again."""
        return [
            {"line": key[0], "compiles": count, "cause": self._causes[key]}
            for key, count in self._recompiles.most_common()
            if count >= _RECURRING
        ]


class Forecast(Summary):
    """What an accelerator would make of steps that the CPU has interpreted. It compiles nothing."""

    def __init__(self, logs: Iterable[_C.OpLog]) -> None:
        super().__init__()
        self._router, self._changes = Router(CHEAP_NS_ON_AN_ACCELERATOR), Recompiles()
        self._costs: dict[bytes, float] = {}
        for log in logs:
            try:
                launch = log.retrace(skips=True)
            except RuntimeError:  # It has a call that only the CPU's kernel can plan.
                continue
            if launch:
                self._add(launch)

    @property
    def programs(self) -> int:
        return len(self._costs)

    @property
    def compile_seconds(self) -> float:
        return sum(self._costs.values()) / 1e9

    def _add(self, launch: _C.Launch) -> None:
        if launch.is_small:
            return
        if isinstance(route := self._router.route(launch), list):
            for piece in route:
                self._add(piece)
            return
        self.add_run(launch, route)
        if (key := (route.bucket or launch).key) not in self._costs:
            self._costs[key], graph = cost_ns(len(launch)), RecordedGraph(launch)
            sites, constants = node_sites(graph, launch.sites), graph.constants(launch.scalars)
            self._add_compile(route, self._changes.note(graph, sites, constants, []))
