"""When work that is being interpreted gets compiled, under `XLA_EXECUTION=auto`.

A new call is dispatched eagerly. Calls that keep coming in one order form a hot trace, which is
promoted: from then on its calls are recorded. Their graph is interpreted while its program is
compiled in the background. We promote and compile when the time that a program would have saved has
reached the likely cost of a compile. A script that ends or captures its own steps gets an early
compile.

A program differs from the interpreter in its last bits, so the step at which it takes over must
follow from the script alone. Work is therefore estimated from shapes, in csrc/aten/work.cpp. No
decision here may depend on a clock, on the disk cache, or on whether a compile has finished.
"""

import dataclasses
import functools
import warnings
from collections import OrderedDict, deque
from concurrent.futures import Future

import numpy as np
import torch

from torch_xlaplugin._base import events
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import compiler
from torch_xlaplugin._executor.compile.programs import Program, ProgramCache
from torch_xlaplugin._executor.costs import cost_ns
from torch_xlaplugin._executor.tiering.execution_mode import ExecutionMode
from torch_xlaplugin._runtime import client

NEW = "it is new"
RARE = "a program would not yet have saved the time of its compile"
COMPILING = "its program is being compiled"
FAILED = "its compile failed"
ASKED = "XLA_EXECUTION is interpret"
DETERMINISTIC = "deterministic algorithms have been asked for"

# Tracing holds the GIL, so the first steps of a script show their results before it starts.
STEPS_BEFORE_EARLY_COMPILE = 3
EARLY_COMPILES = 6  # After so many, a step gets one only by coming three times in a row.
_MAX_REMEMBERED = 1024
_MAX_SEGMENTS_IN_A_STEP = 8
# The share of a compile's cost that is interpreted after its start. Then the step waits for it.
_OVERLAP = 0.125
# The host has to wait for a busy accelerator, which then stands idle until the next launch.
_STALLS_FOR_A_COMPILE = 8

_Segment = _C.OpLog | _C.Launch


@dataclasses.dataclass
class _Usage:
    """How much a hot trace or a graph has run."""

    runs: int = 0
    work_ns: int = 0  # What a program would have saved of them.
    scalars: np.ndarray | None = None  # From an earlier run, to show which scalars vary.
    is_promoted: bool = False  # Its compile has been started, or would have been.
    has_failed: bool = False  # Its compile has failed, so it stays interpreted.

    def add(self, run: _C.HotTrace | _C.Launch) -> None:
        self.runs += 1
        self.work_ns += run.saved_ns if client.platform().is_host else run.work_ns

    def pays(self, operators: int) -> bool:
        return self.runs > 2 and self.work_ns >= cost_ns(operators)


def _announce(begun: int, program: Program, compiled: Future) -> None:
    if not compiled.exception():
        events.emit(events.Kind.COMPILE, begun, program=program)


def _identity(segment: _Segment) -> int | bytes:
    return segment.key if isinstance(segment, _C.Launch) else segment.all.hash


def _retraced(log: _C.OpLog) -> _C.Launch | None:
    try:
        return log.retrace(skips=False)
    except RuntimeError:  # It needs calls that nobody has planned. The next step will show them.
        return None


class Policy:
    def __init__(self, mode: ExecutionMode, programs: ProgramCache) -> None:
        self._mode, self._programs = mode, programs
        self._restart(is_repeatable=False)

    def _restart(self, is_repeatable: bool) -> None:
        """Forgets all usage, so that later work is compiled just as in a new process."""
        self._is_repeatable = is_repeatable  # Whether `cudnn.deterministic` is set.
        self._usages: OrderedDict[int | bytes, _Usage] = OrderedDict()
        self._paid: deque[int] = deque(maxlen=8)  # The sizes of traces that await their graph.
        self._steps: deque[list[_Segment]] = deque([[], [], []], 3)  # The last is unfinished.
        self._marks = self._early_compiles = 0
        self._repeats = 0  # How many steps in a row have been like the one before.
        self._work_ns = 0  # All that has been interpreted.
        # For each graph that is being compiled, the `_work_ns` at which its program takes over.
        self._switches: dict[bytes, float] = {}
        _C.demote_all()

    def note_seeding(self) -> None:
        """Under `cudnn.deterministic`, each seeded run starts as the first one did."""
        self._is_repeatable = False
        self._reason_never_to_compile()

    def skip_to_programs(self) -> None:
        """Ends the interpreting of graphs that are being compiled, since the script now waits."""
        self._switches.clear()

    def _is_before_switch(self, key: bytes) -> bool:
        return self._switches.get(key, 0) > self._work_ns

    def _is_compiling(self) -> bool:
        self._switches = {key: due for key, due in self._switches.items() if due > self._work_ns}
        return bool(self._switches)

    def _reason_never_to_compile(self) -> str:
        if self._mode.current != "auto":
            return ASKED
        # A script may seed first and set the flag afterwards.
        if torch.backends.cudnn.deterministic and not self._is_repeatable:
            self._restart(is_repeatable=True)
        # That flag promises equal results for equal operands, which only a single mode can keep.
        return DETERMINISTIC if torch.are_deterministic_algorithms_enabled() else ""

    def _usage(self, key: int | bytes) -> _Usage:
        if len(self._usages) >= _MAX_REMEMBERED and key not in self._usages:
            self._usages.popitem(last=False)
        usage = self._usages.get(key) or self._usages.setdefault(key, _Usage())
        self._usages.move_to_end(key)
        return usage

    def _compile(self, launch: _C.Launch, seen: np.ndarray | None) -> None:
        known, usage = self._programs.known(launch.key), self._usage(launch.key)
        is_missing = not (known and known.accepts(launch.scalars))
        # A repeated run finds the programs of the first, and has to switch at the same steps.
        if not usage.is_promoted or (is_missing and not self._is_repeatable):
            self._switches[launch.key] = self._work_ns + _OVERLAP * cost_ns(len(launch))
        usage.is_promoted = True
        if is_missing:
            begun = events.now()
            program = self._programs.start(launch, None, launch.scalars if seen is None else seen)
            program.compiled.add_done_callback(functools.partial(_announce, begun, program))

    def _promote(self, log: _C.OpLog, trace: _C.HotTrace) -> None:
        log.promote(trace)
        self._paid.append(trace.calls)

    def _claim(self, operators: int) -> bool:
        """Whether a promoted trace has paid for a graph of this size. Each pays for only one."""
        if found := next((calls for calls in self._paid if calls <= 2 * operators), 0):
            self._paid.remove(found)
        return bool(found)

    def _add_to_step(self, segment: _Segment) -> None:
        step = self._steps[-1]
        if isinstance(segment, _C.OpLog) and len(step) >= _MAX_SEGMENTS_IN_A_STEP:
            # Each eager call amid recorded ones has cut a graph, and promoting the log ends that.
            while segment.recorded and step and isinstance(step[-1], _C.Launch):
                step.pop()
        if len(step) <= _MAX_SEGMENTS_IN_A_STEP:
            step.append(segment)

    def ran_eagerly(self, log: _C.OpLog) -> str:
        """Takes note of a segment, and says why it was not compiled."""
        if why := self._reason_never_to_compile():
            return why
        self._work_ns += log.all.work_ns
        # Next to a node that has to be compiled, other calls would only cause a second compile.
        if not log.needs_compile:
            # Beside an accelerator's program, an early compile would only replace it.
            if client.platform().is_host or not log.recorded:
                self._add_to_step(log)
            for trace in log.hot_traces:
                (usage := self._usage(trace.hash)).add(trace)
                if usage.pays(trace.calls) and not self._is_compiling():
                    del self._usages[trace.hash]
                    if log.gains_by(trace) or not client.platform().is_host:
                        self._promote(log, trace)
        return NEW if events.listeners and log.first_rare() else RARE

    def _reason_to_use_the_host(self, launch: _C.Launch, is_busy: bool) -> str:
        """An accelerator leaves a small graph to the host until that has cost it a compile."""
        if launch.has_replay or self._programs.known(launch.key) or not launch.is_small:
            return ""
        usage, cost = self._usage(launch.key), cost_ns(len(launch))
        if usage.pays(len(launch)) or (usage.runs and self._claim(len(launch))):
            usage.work_ns = int(cost)
            return ""
        usage.work_ns += int(is_busy * cost / _STALLS_FOR_A_COMPILE)
        return RARE

    def reason_to_interpret(self, launch: _C.Launch, is_busy: bool) -> str:
        """Empty if the graph should run as a program. This may start its compile."""
        if not client.platform().is_host:
            return self._reason_to_use_the_host(launch, is_busy)
        if why := self._reason_never_to_compile():
            return "" if why is DETERMINISTIC and launch.has_replay else why
        usage, size = self._usage(launch.key), len(launch)
        if usage.has_failed:
            return FAILED
        if not usage.is_promoted:
            if self._is_compiling() or not (
                launch.has_replay or usage.pays(size) or (usage.runs and self._claim(size))
            ):
                self._add_to_step(launch)
                usage.scalars = launch.scalars
                return RARE
        elif self._is_before_switch(launch.key):
            return COMPILING
        self._compile(launch, usage.scalars)  # Again, if a number that was a constant has changed.
        if self._is_before_switch(launch.key):
            return COMPILING
        program = self._programs.known(launch.key)
        if program and not program.executable:
            compiler.wait_for(program.compiled, program.graph)
            if error := program.compiled.exception():
                usage.has_failed = True
                message = f"A step stays interpreted, since its compile failed: {error}"
                warnings.warn(message, stacklevel=2)
                return FAILED
        return ""

    def interpreted(self, launch: _C.Launch) -> None:
        self._usage(launch.key).add(launch)
        self._work_ns += launch.work_ns

    def compile_early(self) -> None:
        """Compiles the latest step that the script has ended."""
        if self._reason_never_to_compile():
            return
        before, latest = {_identity(each): each for each in self._steps[0]}, self._steps[1]
        if not 0 < len(latest) <= _MAX_SEGMENTS_IN_A_STEP:
            return
        is_paid = isinstance(latest[0], _C.Launch) and self._claim(len(latest[0]))
        if self._early_compiles >= EARLY_COMPILES and self._repeats < 2 and not is_paid:
            return
        self._steps[0], self._steps[1] = [], []
        self._early_compiles += not is_paid
        # Where only some calls were recorded, it takes the next step to show the whole graph.
        is_partial = any(isinstance(each, _C.OpLog) and each.recorded for each in latest)
        for segment in latest:
            earlier = before.get(_identity(segment))
            if isinstance(segment, _C.Launch):
                if not is_partial:
                    seen = earlier.scalars if isinstance(earlier, _C.Launch) else None
                    self._compile(segment, seen)
                continue
            self._promote(segment, segment.all)
            if not is_partial and (launch := _retraced(segment)):
                other = _retraced(earlier) if isinstance(earlier, _C.OpLog) else None
                self._compile(launch, other.scalars if other and other.key == launch.key else None)
                self._claim(len(launch))

    def has_unmarked_work(self) -> bool:
        return bool(self._steps[-1])

    def step_marked(self) -> None:
        if self.has_unmarked_work():
            self._marks += 1
            self._steps.append([])
            before, latest, _ = (list(map(_identity, step)) for step in self._steps)
            self._repeats = self._repeats + 1 if before == latest else 0
            is_due = self._marks > STEPS_BEFORE_EARLY_COMPILE and self._repeats
            if is_due and not self._is_compiling():
                self.compile_early()
