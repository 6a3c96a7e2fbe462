"""When work that is being interpreted gets compiled, under `XLA_EXECUTION=auto`.

A new call runs at once. Calls that keep coming in one order are *heated*: from then on they are
recorded. The graph that they form is interpreted while its program is compiled in the background.
We heat and compile when the work spent interpreting has reached the likely cost of a compile. Only
a script that ends or captures its own steps gets them compiled sooner, since it has asked for that.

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
from torch_xlaplugin._executor import compiler, execution, programs

NEW = "it is new"
RARE = "it has not yet run for as long as a compile would take"
COMPILING = "its program is being compiled"
FAILED = "its compile failed"
ASKED = "XLA_EXECUTION is interpret"
DETERMINISTIC = "deterministic algorithms have been asked for"

# Tracing holds the GIL, so the first steps of a script show their results before it starts.
STEPS_BEFORE_A_HEAD_START = 3
HEAD_STARTS = 6  # After so many, a step gets one only by coming three times in a row.
_MAX_REMEMBERED = 1024
_MAX_SEGMENTS_IN_A_STEP = 8
# The share of a compile's cost that is interpreted after its start. Then the step waits for it.
_OVERLAP = 0.125


def cost_ns(operators: int) -> float:
    """Of tracing and compiling, as measured on two cores."""
    return 1e9 + 1e7 * operators


@dataclasses.dataclass
class _Record:
    """Of a stretch of calls, or of a graph."""

    runs: int = 0
    work_ns: int = 0
    scalars: np.ndarray | None = None  # Of an earlier run, which tell those that vary.
    is_promoted: bool = False  # Its compile has been started, or would have been.
    has_failed: bool = False  # Its compile has, so it stays interpreted.

    def add(self, work_ns: int) -> None:
        self.runs, self.work_ns = self.runs + 1, self.work_ns + work_ns

    def pays(self, operators: int) -> bool:
        return self.runs > 2 and self.work_ns >= cost_ns(operators)


_Work = _C.Tape | _C.Launch


@dataclasses.dataclass
class _History:
    records: OrderedDict[int | bytes, _Record] = dataclasses.field(default_factory=OrderedDict)
    # The sizes of heated stretches, whose graphs have paid already.
    owed: deque[int] = dataclasses.field(default_factory=lambda: deque(maxlen=8))
    # The last is unfinished.
    steps: deque[list[_Work]] = dataclasses.field(default_factory=lambda: deque([[], [], []], 3))
    marks: int = 0
    repeats: int = 0  # How many steps in a row have been like the one before.
    head_starts: int = 0
    work_ns: int = 0  # All that has been interpreted.
    # By the key of a graph that is being compiled, the `work_ns` at which its program takes over.
    switches: dict[bytes, float] = dataclasses.field(default_factory=dict)
    is_repeatable: bool = False  # Whether `cudnn.deterministic` was set when it began.

    def is_before_switch(self, key: bytes) -> bool:
        return self.switches.get(key, 0) > self.work_ns

    def is_compiling(self) -> bool:
        self.switches = {key: due for key, due in self.switches.items() if due > self.work_ns}
        return bool(self.switches)


_history = _History()


def _start_afresh() -> None:
    """What follows is compiled just as it would be in a new process."""
    global _history
    _history = _History(is_repeatable=torch.backends.cudnn.deterministic)
    _C.cool()


def note_seeding() -> None:
    """Under `cudnn.deterministic`, each seeded run starts as the first one did."""
    _history.is_repeatable = False
    _reason_never_to_compile()


def skip_to_programs() -> None:
    """For a script that waits for all compiles."""
    _history.switches.clear()


def _reason_never_to_compile() -> str:
    if execution.current != "auto":
        return ASKED
    # A script may seed first and set the flag afterwards.
    if torch.backends.cudnn.deterministic and not _history.is_repeatable:
        _start_afresh()
    # That promises equal results for equal operands, which only one way of running can keep.
    return DETERMINISTIC if torch.are_deterministic_algorithms_enabled() else ""


def _record(key: int | bytes) -> _Record:
    records = _history.records
    if len(records) >= _MAX_REMEMBERED and key not in records:
        records.popitem(last=False)
    record = records.get(key) or records.setdefault(key, _Record())
    records.move_to_end(key)
    return record


def _announce(begun: int, program: programs.Program, compiled: Future) -> None:
    if not compiled.exception():
        events.emit(events.Kind.COMPILE, begun, program=program)


def _compile(launch: _C.Launch, seen: np.ndarray | None) -> None:
    known, record = programs.known(launch.key), _record(launch.key)
    is_missing = not (known and known.accepts(launch.scalars))
    # A repeated run finds the programs of the first, and has to switch at the same steps.
    if not record.is_promoted or (is_missing and not _history.is_repeatable):
        _history.switches[launch.key] = _history.work_ns + _OVERLAP * cost_ns(len(launch))
    record.is_promoted = True
    if is_missing:
        begun, program = (
            events.now(),
            programs.start(launch, None, launch.scalars if seen is None else seen),
        )
        program.compiled.add_done_callback(functools.partial(_announce, begun, program))


def _heat(tape: _C.Tape, part: _C.Stretch) -> None:
    tape.heat(part)
    _history.owed.append(part.calls)


def _claim(operators: int) -> bool:
    """Whether a graph of this size has been paid for. It is so only once."""
    if found := next((calls for calls in _history.owed if calls <= 2 * operators), 0):
        _history.owed.remove(found)
    return bool(found)


def _keep_for_a_head_start(work: _Work) -> None:
    if len(_history.steps[-1]) <= _MAX_SEGMENTS_IN_A_STEP:
        _history.steps[-1].append(work)


def ran_at_once(tape: _C.Tape) -> str:
    """Takes note of a segment, and says why it was not compiled."""
    if why := _reason_never_to_compile():
        return why
    _history.work_ns += tape.all.work_ns
    # Next to a node that has to be compiled, other calls would only cause a second compile.
    if not tape.needs_compile:
        _keep_for_a_head_start(tape)
        for stretch in tape.stretches:
            (record := _record(stretch.hash)).add(stretch.work_ns)
            if record.pays(stretch.calls) and not _history.is_compiling():
                del _history.records[stretch.hash]
                _heat(tape, stretch)
    return NEW if events.listeners and tape.first_rare() else RARE


def reason_to_interpret(launch: _C.Launch) -> str:
    """Empty if the graph has a program that should run. This may start its compile."""
    if why := _reason_never_to_compile():
        return "" if why is DETERMINISTIC and launch.has_replay else why
    record = _record(launch.key)
    if record.has_failed:
        return FAILED
    if not record.is_promoted:
        size = len(launch)
        if _history.is_compiling() or not (
            launch.has_replay or record.pays(size) or (record.runs and _claim(size))
        ):
            _keep_for_a_head_start(launch)
            record.scalars = launch.scalars
            return RARE
    elif _history.is_before_switch(launch.key):
        return COMPILING
    _compile(launch, record.scalars)  # Again, if a number that was a constant has changed.
    if _history.is_before_switch(launch.key):
        return COMPILING
    program = programs.known(launch.key)
    if program and not program.executable:
        compiler.wait_for(program.compiled, program.graph)
        if error := program.compiled.exception():
            record.has_failed = True
            message = f"A step stays interpreted, since its compile failed: {error}"
            warnings.warn(message, stacklevel=2)
            return FAILED
    return ""


def interpreted(launch: _C.Launch) -> None:
    _record(launch.key).add(work_ns := launch.work_ns)
    _history.work_ns += work_ns


def _identity(work: _Work) -> int | bytes:
    return work.key if isinstance(work, _C.Launch) else work.all.hash


def _rehearsed(tape: _C.Tape) -> _C.Launch | None:
    try:
        return tape.rehearse()
    except RuntimeError:  # It needs calls that nobody has planned. The next step will show them.
        return None


def give_head_start() -> None:
    """Compiles the latest step that the script has ended."""
    if _reason_never_to_compile():
        return
    before, latest = {_identity(work): work for work in _history.steps[0]}, _history.steps[1]
    if not 0 < len(latest) <= _MAX_SEGMENTS_IN_A_STEP:
        return
    is_owed = isinstance(latest[0], _C.Launch) and _claim(len(latest[0]))
    if _history.head_starts >= HEAD_STARTS and _history.repeats < 2 and not is_owed:
        return
    _history.steps[0], _history.steps[1] = [], []
    _history.head_starts += not is_owed
    is_partial = any(isinstance(work, _C.Tape) and work.recorded for work in latest)
    for work in latest:
        twin = before.get(_identity(work))
        if isinstance(work, _C.Launch):
            if not is_partial:
                _compile(work, twin.scalars if isinstance(twin, _C.Launch) else None)
            continue
        _heat(work, work.all)
        # Where some calls were recorded, only the next step can show the whole graph.
        if not is_partial and (launch := _rehearsed(work)):
            other = _rehearsed(twin) if isinstance(twin, _C.Tape) else None
            _compile(launch, other.scalars if other and other.key == launch.key else None)
            _claim(len(launch))


def has_unmarked_work() -> bool:
    return bool(_history.steps[-1])


def step_marked() -> None:
    if has_unmarked_work():
        _history.marks += 1
        _history.steps.append([])
        is_like = list(map(_identity, _history.steps[0])) == list(map(_identity, _history.steps[1]))
        _history.repeats = _history.repeats + 1 if is_like else 0
        if (
            _history.marks > STEPS_BEFORE_A_HEAD_START
            and _history.repeats
            and not _history.is_compiling()
        ):
            give_head_start()
