"""Arithmetic on spans of time, and where the steps of a recording begin and end."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch_xlaplugin._base.events import CALLS, RUNS, Kind
from torch_xlaplugin._executor.compile.programs import Event


class Spans:
    """The union of some events' time intervals."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted((event.start, event.end) for event in events):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._totals = [0, *itertools.accumulate(lengths)]

    def _before(self, time: int) -> int:
        count = bisect.bisect_right(self._starts, time)
        return self._totals[count] - (max(self._ends[count - 1] - time, 0) if count else 0)

    def within(self, start: int, end: int) -> int:
        return self._before(end) - self._before(start)

    def gap_after(self, time: int) -> int:
        """How long it is from `time` until the next span begins, if one does."""
        index = bisect.bisect_left(self._starts, time)
        return self._starts[index] - time if index < len(self._starts) else 0


class Step(NamedTuple):
    start: int
    end: int
    ended_by: Event


def _closing_optimizer_steps(events: Sequence[Event], cuts: set[Event]) -> set[Any]:
    """The stack of the first mark after each optimizer step, or else of the first cut after it."""
    places = set()
    following: list[list[Event]] = []
    for event in events:
        if event.kind is Kind.OPTIMIZER:
            following.append([])
        elif following and event in cuts:
            following[-1].append(event)
    for calls in filter(None, following):
        marks = (call for call in calls if call.kind in (Kind.MARK, Kind.AUTOMATIC))
        places.add(next(marks, calls[0]).stack)
    return places


def _boundaries(events: Sequence[Event]) -> list[Event]:
    """The calls that end an iteration of the loop. Not every mark does: it may be a stray one."""
    running = {event.call for event in events if event.kind in RUNS}
    cuts = [e for e in events if e.kind is Kind.MARK or (e.kind in CALLS and e in running)]
    places = _closing_optimizer_steps(events, set(cuts))
    while True:
        # A call that repeats within only a few of the steps found so far is in a loop of its own,
        # such as an evaluation. Each pass adds the call that ends the steps of one such loop.
        step, counts, steps_of = 0, Counter[Any](), dict[Any, set[int]]()
        for cut in cuts:
            step += cut.stack in places
            counts[cut.stack] += 1
            steps_of.setdefault(cut.stack, set()).add(step)
        loose = [
            cut
            for cut in cuts
            if cut.stack not in places
            and (not step or 2 * len(steps_of[cut.stack]) < min(step, counts[cut.stack]))
        ]
        looping = [cut for cut in loose if counts[cut.stack] > 1]
        marks = [cut for cut in looping if cut.kind is Kind.MARK]
        unmarked = [cut for cut in looping if not cut.name]
        chosen = marks or unmarked or ([] if places else loose)
        if not chosen:
            return [cut for cut in cuts if cut.stack in places]
        places.add(chosen[-1].stack)


def steps_of(events: Iterable[Event], start: int) -> list[Step]:
    """The steps that `StepTrace` marks, or else those that the loop's own calls imply."""
    ordered = sorted(events, key=lambda event: event.end)
    ends = [event for event in ordered if event.kind is Kind.STEP_SCOPE] or _boundaries(ordered)
    starts = [start, *(event.end for event in ends)]
    return [Step(begun, event.end, event) for begun, event in zip(starts, ends, strict=False)]
