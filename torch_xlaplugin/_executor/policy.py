"""When work that is being interpreted gets compiled, under `XLA_EXECUTION=auto`.

A new call runs at once. Calls that keep coming in one order are *heated*: from then on they are
recorded. The graph that they form is interpreted until its program, compiled in the background, is
ready. Like a skier who buys once the rent has reached the price, we heat and compile when the time
spent interpreting has reached the likely cost. Only a script that ends or captures its own steps
gets them compiled sooner, since it has asked for that.
"""

import dataclasses
import functools
import math
import warnings
from collections import OrderedDict, deque
from concurrent.futures import Future

import numpy as np

from torch_xlaplugin._base import events
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import compiler, execution, programs

NEW = "it is new"
RARE = "it has not yet run for as long as a compile would take"
COMPILING = "its program is being compiled"
FAILED = "its compile failed"
SLOWER = "its program is slower"
ASKED = "XLA_EXECUTION is interpret"

# Tracing holds the GIL, so the first steps of a script show their results before it starts.
STEPS_BEFORE_A_HEAD_START = 3
HEAD_STARTS = 6  # After so many, a step gets one only by coming three times in a row.
_MAX_REMEMBERED = 1024
_MAX_SEGMENTS_IN_A_STEP = 8


def cost_ns(operators: int) -> float:
    """Of tracing and compiling, as measured on two cores."""
    return 1e9 + 1e7 * operators


@dataclasses.dataclass
class _Record:
    """Of a stretch of calls, or of a graph."""

    runs: int = 0
    spent_ns: int = 0
    fastest_ns: float = math.inf
    scalars: np.ndarray | None = None  # Of an earlier run, which tell those that vary.
    verdict: str = ""  # Why it stays interpreted for good.

    def add(self, spent_ns: int) -> None:
        self.runs, self.spent_ns = self.runs + 1, self.spent_ns + spent_ns
        self.fastest_ns = min(self.fastest_ns, spent_ns)

    def pays(self, operators: int) -> bool:
        return self.runs > 2 and self.spent_ns >= cost_ns(operators)


_records: OrderedDict[int | bytes, _Record] = OrderedDict()
_owed: deque[int] = deque(
    maxlen=8
)  # The sizes of heated stretches, whose graphs have paid already.
_steps: deque[list[_C.Tape | _C.Launch]] = deque([[], [], []], maxlen=3)  # The last is unfinished.
_marks = 0
_repeats = 0  # How many steps in a row have been like the one before.
_head_starts = 0


def _record(key: int | bytes) -> _Record:
    if len(_records) >= _MAX_REMEMBERED and key not in _records:
        _records.popitem(last=False)
    record = _records.get(key) or _records.setdefault(key, _Record())
    _records.move_to_end(key)
    return record


def _announce(begun: int, program: programs.Program, compiled: Future) -> None:
    if not compiled.exception():
        events.emit(events.Kind.COMPILE, begun, program=program)


def _compile(launch: _C.Launch, seen: np.ndarray | None) -> None:
    known = programs.known(launch.key)
    if not (known and known.accepts(launch.scalars)):
        begun, program = (
            events.now(),
            programs.start(launch, None, launch.scalars if seen is None else seen),
        )
        program.compiled.add_done_callback(functools.partial(_announce, begun, program))


def _heat(tape: _C.Tape, part: _C.Stretch) -> None:
    tape.heat(part)
    _owed.append(part.calls)


def _claim(operators: int) -> bool:
    """Whether a graph of this size has been paid for. It is so only once."""
    if found := next((calls for calls in _owed if calls <= 2 * operators), 0):
        _owed.remove(found)
    return bool(found)


def _keep_for_a_head_start(work: _C.Tape | _C.Launch) -> None:
    if len(_steps[-1]) <= _MAX_SEGMENTS_IN_A_STEP:
        _steps[-1].append(work)


def ran_at_once(tape: _C.Tape) -> str:
    """Takes note of a segment, and says why it was not compiled."""
    if execution.current != "auto":
        return ASKED
    # Next to a node that has to be compiled, other calls would only cause a second compile.
    if not tape.needs_compile:
        _keep_for_a_head_start(tape)
        for stretch in tape.stretches:
            (record := _record(stretch.hash)).add(stretch.spent_ns)
            if record.pays(stretch.calls) and not compiler.running:
                del _records[stretch.hash]
                _heat(tape, stretch)
    return NEW if events.listeners and tape.first_rare() else RARE


def reason_to_interpret(launch: _C.Launch) -> str:
    """Empty if the graph has a program that should run. This may start its compile."""
    if execution.current != "auto":
        return ASKED
    record, program = _record(launch.key), programs.known(launch.key)
    if record.verdict:
        return record.verdict
    if program and not program.executable:
        if not program.compiled.done():
            return COMPILING
        if error := program.compiled.exception():
            record.verdict = FAILED
            message = f"A step stays interpreted, since its compile failed: {error}"
            warnings.warn(message, stacklevel=2)
            return FAILED
    if program and program.accepts(launch.scalars):
        times = program.run_times
        if len(times) == times.maxlen and record.fastest_ns < math.inf:
            record.verdict = SLOWER if min(times) > 2 * record.fastest_ns else ""
            record.fastest_ns = math.inf
        return record.verdict
    size, is_free = len(launch), not compiler.running
    if program or (
        is_free and (launch.has_replay or record.pays(size) or (record.runs and _claim(size)))
    ):
        _compile(launch, record.scalars)
        return COMPILING
    _keep_for_a_head_start(launch)
    record.scalars = launch.scalars
    return RARE


def interpreted(launch: _C.Launch, spent_ns: int) -> None:
    _record(launch.key).add(spent_ns)


def _identity(work: _C.Tape | _C.Launch) -> int | bytes:
    return work.key if isinstance(work, _C.Launch) else work.all.hash


def _rehearsed(tape: _C.Tape) -> _C.Launch | None:
    try:
        return tape.rehearse()
    except RuntimeError:  # It needs calls that nobody has planned. The next step will show them.
        return None


def give_head_start() -> None:
    """Compiles the latest step that the script has ended."""
    global _head_starts
    before, latest = {_identity(work): work for work in _steps[0]}, _steps[1]
    if execution.current != "auto" or not 0 < len(latest) <= _MAX_SEGMENTS_IN_A_STEP:
        return
    is_owed = isinstance(latest[0], _C.Launch) and _claim(len(latest[0]))
    if _head_starts >= HEAD_STARTS and _repeats < 2 and not is_owed:
        return
    _steps[0], _steps[1] = [], []
    _head_starts += not is_owed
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
            _record(launch.key).fastest_ns = work.all.spent_ns


def has_unmarked_work() -> bool:
    return bool(_steps[-1])


def step_marked() -> None:
    global _marks, _repeats
    if has_unmarked_work():
        _marks += 1
        _steps.append([])
        is_like = list(map(_identity, _steps[0])) == list(map(_identity, _steps[1]))
        _repeats = _repeats + 1 if is_like else 0
        if _marks > STEPS_BEFORE_A_HEAD_START and _repeats and not compiler.running:
            give_head_start()
