"""Finds the start or the end of a step that stays the same while the rest changes."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.shapes.outlines import Outline
from torch_xlaplugin._lowering.dynamic.templates import Sample
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph

# A split costs a launch at every step, and stores what would have been fused across it. So a part
# must be a good share of the nodes, or else update many tensors, as an optimizer's few nodes do.
_MIN_NODES, _MIN_SHARE, _MIN_UPDATES = 16, 0.25, 4

# An earlier graph is of the same step only if it has the forms of this share of the nodes.
_MIN_ALIKE = 0.9

# The first few steps of a loop often have other operators than the rest.
_CHANGES_OF_OPERATORS = 6


class Split(NamedTuple):
    starts: list[int]  # The first node of each piece after the first.
    changing: slice | None = None  # The piece whose sizes change.
    earlier: Sample | None = None  # That piece in an earlier step.


def _common(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    return int(np.append(a[:count] != b[:count], True).argmax())


def _position(part: np.ndarray, whole: np.ndarray, likely: int) -> int | None:
    for start in likely, *np.flatnonzero(whole == part[0]).tolist():
        if np.array_equal(whole[start : start + len(part)], part):
            return start
    return None


class Splitter:
    def __init__(self) -> None:
        self._recent: deque[Outline] = deque(maxlen=8)  # Graphs that had no program.
        # The ids of the nodes of each fixed part that has been split off.
        self._heads: deque[np.ndarray] = deque(maxlen=8)
        self._tails: deque[np.ndarray] = deque(maxlen=8)

    def _worthwhile(self, launch: _C.Launch, first: int, end: int) -> tuple[int, int]:
        """Widens the changing nodes over a fixed part that is not worth a program."""
        count = len(launch)
        least = max(_MIN_NODES, _MIN_SHARE * count)
        if 0 < count - end < least:
            graph = RecordedGraph(launch)
            updated = graph.outputs[: len(graph.donated)]
            end = end if sum(graph.makers[v] >= end for v in updated) >= _MIN_UPDATES else count
        return first if first >= least else 0, end

    def _by_sizes(self, launch: _C.Launch, outline: Outline) -> Iterator[Split]:
        for other in reversed(self._recent):
            is_alike = np.isin(outline.forms, other.forms)
            is_resized = is_alike & ~np.isin(outline.ids, other.ids)
            if is_alike.mean() < _MIN_ALIKE or not (is_resized & outline.is_resizable).any():
                continue
            changed = np.flatnonzero(is_resized)
            first, end = int(changed[0]), int(changed[-1]) + 1
            if _position(outline.forms[first:end], other.forms, first) is None:
                continue
            first, end = self._worthwhile(launch, first, end)
            if (start := _position(outline.forms[first:end], other.forms, first)) is not None:
                earlier = other.part(other.sample, start, start + end - first)
                yield self._noted(outline, first, end)._replace(
                    changing=slice(first, end), earlier=earlier
                )

    def _by_operators(self, launch: _C.Launch, outline: Outline) -> Split:
        ids = outline.ids

        def fixed(known: deque[np.ndarray], step: int) -> int:
            whole = [len(x) for x in known if _common(ids[::step], x[::step]) == len(x) < len(ids)]
            shared = (_common(ids[::step], other.ids[::step]) for other in self._recent)
            longest = sorted((count for count in shared if count < len(ids)), reverse=True)
            return max(whole or longest[_CHANGES_OF_OPERATORS - 1 :] or [0])

        first, end = fixed(self._heads, 1), len(ids) - fixed(self._tails, -1)
        return self._noted(outline, *self._worthwhile(launch, first * (first < end), end))

    def _noted(self, outline: Outline, first: int, end: int) -> Split:
        for known, part in (self._heads, outline.ids[:first]), (self._tails, outline.ids[end:]):
            if len(part) and not any(np.array_equal(part, each) for each in known):
                known.append(part)
        return Split([start for start in (first, end) if 0 < start < len(outline)])

    def find(self, launch: _C.Launch, outline: Outline) -> Split:
        """For a graph that has no program."""
        split = next(self._by_sizes(launch, outline), None) or self._by_operators(launch, outline)
        self._recent.append(outline)
        return split
