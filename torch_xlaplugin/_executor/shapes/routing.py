"""Decides how a graph runs that has no program of its own: padded, in pieces, or compiled as it is.

The first graph of a structure gets an exact program. One that differs from it only in sizes shows
which sizes vary, and from then on buckets serve. No decision depends on a clock.
"""

import dataclasses
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from torch_xlaplugin._base import settings
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.costs import cost_ns
from torch_xlaplugin._executor.shapes.bucketing import DIRECT, Bucketed, Route, cheap_ns
from torch_xlaplugin._executor.shapes.outlines import Outline
from torch_xlaplugin._executor.shapes.splitting import Splitter
from torch_xlaplugin._lowering.dynamic.templates import Sample, Template
from torch_xlaplugin._lowering.ir.forms import FixedError
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.sizes import tracing

_MAX_SAMPLES = 8
_MAX_BUCKETS = 64
_MAX_PIECES = 256
# Pieces cost more than one exact program, so they wait for a sign that more shapes will come.
_SAMPLES_TO_SPLIT = 3

# A shape gets one exact program after all if it has run this often, at short intervals, and is one
# of a few or makes up most of the runs.
_RUNS_FOR_EXACT, _MAX_INTERVAL, _FEW_SHAPES = 16, 64, 8

# The first few sizes of a large result may be those of a model's weights, as it is built layer by
# layer. Padding would then only take memory.
_WEIGHT_SHAPES, _MAX_BYTES_ADDED = 4, 64 << 20

V = TypeVar("V")


class _Recent(OrderedDict[bytes, V], Generic[V]):
    def __init__(self, most: int, make: Callable[[], V]) -> None:
        super().__init__()
        self._most, self._make = most, make

    def use(self, key: bytes) -> V:
        if key not in self:
            self[key] = self._make()
            if len(self) > self._most:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]


class _Padded(NamedTuple):
    bucket: Bucketed
    registers: list[int]
    waste_ns: float


@dataclasses.dataclass
class _Family:
    """The graphs with one structure."""

    buckets: list[Bucketed] = dataclasses.field(default_factory=list)  # The smallest comes first.
    starts: list[int] | None = None  # Where they are split, once that has been decided.
    refusal: str = ""  # Why they cannot be padded.
    wasted_ns: float = 0  # In buckets that are too large, since the latest compile.
    shapes: int = 0
    runs: int = 0


@dataclasses.dataclass
class _Decision:
    """What has been decided for one key. With neither `starts` nor `padded` it runs as it is."""

    family: _Family | None = None
    starts: list[int] | None = None
    padded: _Padded | None = None
    offsets: bytes = b""  # The scalars that `padded` has taken for sizes.
    first_launch: int = 0
    runs: int = 0


class Router:
    def __init__(self, cheap_ns: int | None = None) -> None:
        """Padding may add `cheap_ns` of work to any step. The default is the platform's."""
        self._cheap_ns = cheap_ns
        self._is_enabled = not settings.flag("XLA_STATIC_SHAPES")
        self._splitter = Splitter()
        self._decisions = _Recent(256, _Decision)  # By key.
        self._families = _Recent(128, _Family)  # By structure.
        self._samples: _Recent[list[Sample]] = _Recent(128, list)  # By sequence of forms.
        self._pieces: list[_C.Launch] = []  # Of the latest split.
        self._inputs: deque[tuple[int | None, ...]] = deque(maxlen=32)  # None is a dynamic size.
        self._padded_before: deque[Outline] = deque(maxlen=8)
        self._launches = 0

    def will_be_padded(self, shape: tuple[int, ...]) -> bool:
        """Whether a bucket has an input that a tensor of this shape is likely to be."""
        return any(
            len(each) == len(shape)
            and all(n in (None, own) for n, own in zip(each, shape, strict=True))
            for each in self._inputs
        )

    def _is_piece(self, launch: _C.Launch) -> bool:
        return any(launch is piece for piece in self._pieces)

    def route(self, launch: _C.Launch, is_stale: bool = False) -> Route | list[_C.Launch]:
        """A list has the pieces that take the launch's place.

        `is_stale` says that its exact program has a constant which has since changed.
        """
        if not self._is_enabled or launch.has_replay:
            return DIRECT
        self._launches += 1
        decision = self._decisions.use(launch.key)
        if self._is_outdated(launch, decision, is_stale):
            with tracing():
                self._decide(launch, decision)
        if (decision.starts or decision.padded) and self._deserves_exact(decision):
            decision.starts = decision.padded = None
        if decision.starts:
            self._pieces = launch.split(decision.starts)
            return self._pieces
        assert decision.family
        if not (padded := decision.padded):
            return Route(is_piece=self._is_piece(launch), refusal=decision.family.refusal)
        return Route(padded.bucket, padded.registers, self._is_piece(launch))

    def _is_outdated(self, launch: _C.Launch, decision: _Decision, is_stale: bool) -> bool:
        family, padded = decision.family, decision.padded
        if not family:
            return True
        if not padded:
            # The first graph of a family need not be compiled again if the others' programs fit it.
            return is_stale and not decision.runs and bool(family.buckets or family.starts)
        if decision.offsets != _offsets(padded, launch):
            return True
        return bool(padded.waste_ns) and _has_paid(family, launch)

    def give_up(self, launch: _C.Launch, why: str) -> None:
        """The launch's bucket has failed, so it and those like it get exact programs."""
        decision = self._decisions.use(launch.key)
        assert decision.family and decision.padded
        decision.padded.bucket.has_failed = True
        decision.padded, decision.family.refusal = None, why

    def _deserves_exact(self, decision: _Decision) -> bool:
        family = decision.family
        assert family
        decision.runs, family.runs = decision.runs + 1, family.runs + 1
        family.wasted_ns += decision.padded.waste_ns if decision.padded else 0
        return (
            decision.runs >= _RUNS_FOR_EXACT
            and self._launches - decision.first_launch <= _MAX_INTERVAL * decision.runs
            and (family.shapes <= _FEW_SHAPES or 2 * decision.runs > family.runs)
            and not _is_deterministic()
        )

    def _note(self, forms: np.ndarray, sample: Sample) -> list[Sample]:
        samples = self._samples.use(forms.tobytes())
        others = [x for x in samples if not all(map(np.array_equal, x, sample))]
        # The first ones stay, so that what has varied is not taken for fixed again.
        samples[:] = *others[: _MAX_SAMPLES - 1], sample
        return samples

    def _decide(self, launch: _C.Launch, decision: _Decision) -> None:
        outline = Outline(launch)
        family = self._families.use(outline.structure)
        family.shapes += decision.family is None
        if family.starts is None and not family.buckets and not self._is_piece(launch):
            starts, changing, earlier = self._splitter.find(launch, outline)
            family.starts = starts or None
            if changing and earlier:
                self._note(outline.forms[changing], earlier)
        padded = None if family.starts else self._padded(launch, outline, family)
        decision.family, decision.starts, decision.padded = family, family.starts, padded
        decision.offsets = _offsets(padded, launch) if padded else b""
        decision.first_launch, decision.runs = self._launches, 0

    def _padded(self, launch: _C.Launch, outline: Outline, family: _Family) -> _Padded | None:
        found = ((bucket, bucket.registers(outline.sample)) for bucket in family.buckets)
        fitting = next(((bucket, sizes) for bucket, sizes in found if sizes is not None), None)
        if fitting and fitting[0].has_failed:
            return None
        if fitting:
            padded = _padded_for(launch, *fitting)
            if not (padded.waste_ns and _has_paid(family, launch)):
                return padded
        family.wasted_ns = 0
        samples = self._note(outline.forms, outline.sample)
        is_new = any(not np.array_equal(each.sizes, outline.sample.sizes) for each in samples)
        if not is_new and not family.refusal and (guess := self._guess(outline)):
            return self._bucket(launch, outline, family, [guess, outline.sample])
        if not is_new or (family.refusal and not family.buckets):
            return None
        return self._bucket(launch, outline, family, samples, is_refinement=bool(fitting))

    def _guess(self, outline: Outline) -> Sample | None:
        """An earlier sample for a new structure, from a similar one that is padded already."""
        guesses = map(outline.guess_from, reversed(self._padded_before))
        return next(filter(None, guesses), None)

    def _bucket(
        self,
        launch: _C.Launch,
        outline: Outline,
        family: _Family,
        samples: list[Sample],
        is_refinement: bool = False,
    ) -> _Padded | None:
        template = Template(RecordedGraph(launch), samples)
        compile_ns = 0 if is_refinement else cost_ns(len(launch))
        try:
            bucket = Bucketed(template, launch, self._cheap_ns or cheap_ns(), compile_ns)
        except FixedError as limit:
            family.refusal = str(limit)
            return None
        graph = bucket.graph
        if graph.is_inconsistent:  # The samples come from graphs that are wired otherwise.
            del samples[:-1]
        elif graph.refusals:
            if len(samples) >= _SAMPLES_TO_SPLIT:
                self._split_around(graph.refusals, outline, family, samples)
        elif family.shapes <= _WEIGHT_SHAPES and graph.added_output_bytes() > _MAX_BYTES_ADDED:
            return None
        elif (registers := bucket.registers(outline.sample)) is not None:
            family.buckets = sorted(
                [*family.buckets[-_MAX_BUCKETS:], bucket], key=lambda b: b.work_ns
            )
            self._padded_before.append(outline)
            self._inputs += set(graph.input_patterns()) - set(self._inputs)
            return _padded_for(launch, bucket, registers)
        return None

    def _split_around(
        self, refusals: dict[int, str], outline: Outline, family: _Family, samples: list[Sample]
    ) -> None:
        """Operators with no rule get pieces of their own, and only those compile for each size."""
        count = len(outline)
        starts = [i for i in range(1, count) if (i in refusals) != (i - 1 in refusals)]
        if not 0 < len(starts) < _MAX_PIECES:
            family.refusal = refusals[min(refusals)]
            return
        family.starts = starts
        for start, end in itertools.pairwise([0, *starts, count]):
            for sample in samples[:-1]:
                self._note(outline.forms[start:end], outline.part(sample, start, end))


def _offsets(padded: _Padded, launch: _C.Launch) -> bytes:
    return launch.scalars[padded.bucket.graph.template.offsets].tobytes()


def _padded_for(launch: _C.Launch, bucket: Bucketed, registers: list[int]) -> _Padded:
    return _Padded(bucket, registers, bucket.waste_ns(registers, launch.work_ns))


def _is_deterministic() -> bool:
    """These flags promise equal bits for equal operands, so a shape keeps its first program."""
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _has_paid(family: _Family, launch: _C.Launch) -> bool:
    return family.wasted_ns >= cost_ns(len(launch)) and not _is_deterministic()
