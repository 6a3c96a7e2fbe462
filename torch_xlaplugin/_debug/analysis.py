"""Builds the tables of a report from recorded events. A report's times are in seconds."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from torch_xlaplugin._base.events import RUNS, Kind
from torch_xlaplugin._debug import costs
from torch_xlaplugin._debug.timeline import Spans, steps_of
from torch_xlaplugin._executor.compile.programs import Event

Row = dict[str, Any]
_Key = TypeVar("_Key", bound=Hashable)

# Counting a program's FLOPs means lowering it again, so only the costliest programs are counted.
_MAX_ANALYSED_PROGRAMS = 10


def grouped(events: Iterable[Event], key: Callable[[Event], _Key]) -> dict[_Key, list[Event]]:
    """The events by their `key`. A missing key gives an empty list."""
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return groups


def seconds(events: Iterable[Event]) -> float:
    return sum(event.duration for event in events) / 1e9


def cause_of(call: Event | None) -> Row:
    if call is None:
        return {"cause": Kind.FLUSH.value, "line": None}
    cause = f"{Kind.FALLBACK} of {call.name}" if call.name else call.kind.value
    return {"cause": cause, "line": str(call.line)}


def operators_in(run: Event) -> int:
    return run.values["operators"] if run.values else len(run.program.graph.nodes)


def _mode(run: Event) -> Row:
    if run.values:
        return {"way": "interpreted", "why": run.values["why"]}
    return {"way": "compiled", "why": None}


class Recording:
    def __init__(self, events: Sequence[Event], start: int, end: int) -> None:
        self.start, self.end = start, end
        self.steps = steps_of(events, start)
        self._ends = [step.end for step in self.steps]
        self.events = grouped(events, lambda event: event.kind)
        self.busy = Spans(self.events[Kind.RUN])
        # A background compile belongs to no call and blocks no thread, so it is left out.
        self.compiling = Spans(event for event in self.events[Kind.COMPILE] if event.call)
        self.waiting = Spans(self.events[Kind.WAIT])
        self.runs = sorted((e for e in events if e.kind in RUNS), key=lambda event: event.end)
        self.dispatches = grouped(self.runs, lambda event: event.call)
        self.reads = [call for call in self.events[Kind.READ] if not call.name]
        self.fallbacks = grouped(self.events[Kind.FALLBACK], lambda event: (event.name, event.line))
        self.runs_by_step = grouped(self.runs, lambda event: self.step_at(event.end))
        self.loop_threads = {step.ended_by.thread for step in self.steps}

    def step_at(self, time: int) -> int:
        """The index of the step that contains `time`. After the last step, the number of steps."""
        return bisect.bisect_left(self._ends, time)

    def _own_seconds(self, calls: Sequence[Event]) -> float:
        """The time of `calls`, less compiling, which a later call would otherwise have done."""
        return seconds(calls) - sum(self.compiling.within(c.start, c.end) for c in calls) / 1e9

    def step_rows(self) -> list[Row]:
        # These overlap, so each moment of host time counts only for the first that covers it.
        parts = {
            "compiling": (Kind.COMPILE,),
            "transfers": (Kind.UPLOAD, Kind.DOWNLOAD),
            "waiting": (Kind.WAIT, Kind.DISPATCH),
            "fallbacks": (Kind.FALLBACK,),
        }
        covered: list[Event] = []
        layers = {}
        for name, kinds in parts.items():
            covered += (e for k in kinds for e in self.events[k] if e.thread in self.loop_threads)
            layers[name] = Spans(covered)

        rows = []
        for index, (start, end, _) in enumerate(self.steps):
            row: Row = {"step": index, "time": (end - start) / 1e9}
            counted = 0
            for name, spans in layers.items():
                total = spans.within(start, end)
                row[name], counted = (total - counted) / 1e9, total
            runs = self.runs_by_step[index]
            own = sum(run.duration for run in runs if run.kind is Kind.INTERPRET)
            own = min(own, end - start - counted)
            busy = min(self.busy.within(start, end) + own, end - start)
            row["interpreting"], row["python"] = own / 1e9, (end - start - counted - own) / 1e9
            row["device_busy"], row["device_idle"] = busy / 1e9, (end - start - busy) / 1e9
            row["runs"] = [
                cause_of(run.call) | _mode(run) | {"graph": run.program and run.program.graph.hash}
                for run in runs
            ]
            rows.append(row)
        return rows

    def run_rows(self) -> list[Row]:
        counts = Counter(tuple((cause_of(run.call) | _mode(run)).items()) for run in self.runs)
        return [
            dict(kind) | {"runs": count, "per_step": count / len(self.steps or [0])}
            for kind, count in counts.most_common()
        ]

    def read_rows(self) -> list[Row]:
        rows: list[Row] = [
            {
                "line": str(line),
                "reads": len(reads),
                "runs": sum(len(self.dispatches.get(read, ())) for read in reads),
                "time": self._own_seconds(reads),
            }
            for line, reads in grouped(self.reads, lambda read: read.line).items()
        ]
        return sorted(rows, key=lambda row: -row["time"])

    def fallback_rows(self) -> list[Row]:
        rows: list[Row] = [
            {
                "operator": name,
                "line": str(line),
                "calls": len(calls),
                "time": self._own_seconds(calls),
            }
            for (name, line), calls in self.fallbacks.items()
        ]
        return sorted(rows, key=lambda row: -row["time"])

    def compile_rows(self) -> list[Row]:
        return [
            {"step": self.step_at(event.end), "graph": event.program.graph.hash}
            | cause_of(event.call)
            | {"time": event.duration / 1e9}
            | {"difference": event.program.change and event.program.change.text}
            for event in self.events[Kind.COMPILE]
        ]

    def program_rows(self, peak: float | None) -> list[Row]:
        groups = grouped(self.events[Kind.RUN], lambda run: run.program)
        rows: list[Row] = []
        for program, runs in sorted(groups.items(), key=lambda item: -seconds(item[1])):
            flops = costs.flops(program) if len(rows) < _MAX_ANALYSED_PROGRAMS else None
            rate = flops and flops * len(runs) / seconds(runs) / costs.devices(program)
            rows.append(
                {
                    "graph": program.graph.hash,
                    "operators": len(program.graph.nodes),
                    "runs": len(runs),
                    "time": seconds(runs),
                    "flops": flops,
                    "flops_per_second": rate,
                    "utilisation": rate / peak if rate is not None and peak else None,
                    "peak_memory": program.footprint,
                }
            )
        return rows
