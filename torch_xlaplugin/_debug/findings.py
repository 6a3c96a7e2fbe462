"""The findings of `explain`: what makes the steps slow, how much time it loses, and the fix."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_xlaplugin._base.call_sites import Line
from torch_xlaplugin._base.events import Kind
from torch_xlaplugin._debug.analysis import Recording, grouped, operators_in, seconds
from torch_xlaplugin._debug.sampler import Stall
from torch_xlaplugin._executor.compile.programs import Event

# The first steps build the model, make the optimizer's state and learn which numbers change.
_WARM_UP_STEPS = 3
# What happens fewer times than this is a one-off, such as a short last batch or an evaluation.
_RECURRING = 3
# A cost that cuts no step is reported only if it exceeds this fraction of the steps' time.
_NOTABLE = 0.15
# In a step with fewer operators than this, recording them is not what takes the time.
_MANY_OPERATORS = 100

_FIXES = {
    "host_read": "Read the value aside from the loop, with xm.add_step_closure(..., "
    "run_async=True), or sum it on the device and read it every so many steps. To choose between "
    "tensors by it, use torch.where.",
    "stray_mark_step": "Remove this call. One mark at the end of the step lets XLA fuse across the "
    "whole step, and starts one program instead of several.",
    "fallback": "Express it with operators that have a lowering, or move it out of the step, for "
    "example into the data loader.",
    "slow_input": "Prepare batches while the device works: give the DataLoader num_workers > 0 and "
    "persistent_workers=True, or preprocess the data once, before training.",
    "interpreted": "Keep shapes and options fixed: pad to one length or to a few buckets, give the "
    "DataLoader drop_last=True, and generate with a static cache.",
    "host_bound": "Capture the step with torch.xla.graph, and replay it. torch.compile spares the "
    "model's share of that time.",
    "host_work": "Do this less often, or on another thread, as "
    "xm.add_step_closure(..., run_async=True) does.",
}
_RECOMPILE_FIXES = {
    "shape": "Keep shapes fixed: pad to one length or to a few buckets and mask the padding, and "
    "give the DataLoader drop_last=True.",
    "argument": "This argument is part of the program. Keep it fixed, or pass it as a tensor.",
    "number": "Pass numbers that change as tensors.",
    "operators": "Make each step run the same operators: replace Python branches and loops of a "
    "varying length with torch.where and masks.",
    "outputs": "Keep the same tensors alive at the end of each step.",
    "evicted": "The loop has more distinct graphs than the cache holds. Use fewer shapes.",
}


class Finding(NamedTuple):
    kind: str
    line: str
    time_lost: float
    summary: str
    fix: str


def _finding(kind: str, line: Line, lost: float, summary: str) -> Finding:
    return Finding(kind, str(line), lost, summary, _FIXES[kind])


def _steady_seconds(recording: Recording) -> float:
    """The time of the steps after the first, less compiling."""
    start, end = recording.steps[0].end, recording.steps[-1].end
    return (end - start - recording.compiling.within(start, end)) / 1e9


def _steps_with(recording: Recording, events: Sequence[Event]) -> int:
    return len({recording.step_at(event.end) for event in events} - {len(recording.steps)})


def _blocking_cost(recording: Recording, events: Sequence[Event]) -> float:
    """Seconds lost: the host's time in the calls, plus the device idle time that they cause."""
    lost = 0
    for event in events:
        busy = recording.busy.within(event.start, event.end)
        own = event.duration - busy - recording.compiling.within(event.start, event.end)
        lost += max(own, 0) + min(busy, recording.busy.gap_after(event.end))
    return lost / 1e9


def _splitting(recording: Recording) -> set[Event]:
    """The calls that cut a step with over 5% of its operators on each side, and mid-step marks."""
    sizes = {
        call: sum(map(operators_in, runs)) for call, runs in recording.dispatches.items() if call
    }
    found = set()
    for calls in grouped(sizes, lambda call: recording.step_at(call.end)).values():
        total = later = sum(sizes[call] for call in calls)
        for call in calls:
            later -= sizes[call]
            if min(later, total - later) > 0.05 * total or (later and call.kind is Kind.MARK):
                found.add(call)
    return found


def _cuts(recording: Recording, shares_cores: bool) -> Iterator[Finding]:
    steps, splitting = len(recording.steps), _splitting(recording)
    notable = _NOTABLE * _steady_seconds(recording)
    min_steps = max(steps // 4, min(steps, _RECURRING), 2)

    # A read on another thread, as in an asynchronous closure, does not hold the loop up.
    blocking = [r for r in recording.reads if r.thread in recording.loop_threads or r in splitting]
    for line, reads in grouped(blocking, lambda read: read.line).items():
        cutting = _steps_with(recording, [read for read in reads if read in splitting])
        lost = _blocking_cost(recording, reads)
        if cutting >= min_steps:
            text = f"A value is read in the middle of {cutting} of {steps} steps. That cuts the "
            yield _finding("host_read", line, lost, text + "step, and makes Python wait.")
        elif not shares_cores and _steps_with(recording, reads) >= min_steps and lost > notable:
            # On the CPU, Python and the device take turns on the same cores in any case.
            text = f"{len(reads)} reads make Python wait for the device, which then waits in turn."
            yield _finding("host_read", line, lost, text)

    strays = [mark for mark in recording.events[Kind.MARK] if mark in splitting]
    for line, marks in grouped(strays, lambda mark: mark.line).items():
        if (cutting := _steps_with(recording, marks)) >= min_steps:
            others = recording.compiling, recording.waiting
            spared = sum(spans.within(m.start, m.end) for m in marks for spans in others)
            text = f"A mark_step in the middle of {cutting} of {steps} steps cuts them apart."
            yield _finding("stray_mark_step", line, seconds(marks) - spared / 1e9, text)

    for (name, line), calls in recording.fallbacks.items():
        lost, count = _blocking_cost(recording, calls), _steps_with(recording, calls)
        if count >= min_steps or (count >= _RECURRING and lost > notable):
            text = f"{name} has no lowering and ran on the CPU {len(calls)} times. Each call cuts "
            yield _finding("fallback", line, lost, text + "the step and copies its tensors.")


def _recompiles(recording: Recording) -> Iterator[Finding]:
    avoidable = [
        event
        for event in recording.events[Kind.COMPILE]
        if (change := event.program.change)
        and not event.program.route.bucket
        and (change.kind == "shape" or recording.step_at(event.end) >= _WARM_UP_STEPS)
    ]
    for compiles in grouped(avoidable, lambda event: event.call and event.call.stack).values():
        if len(compiles) >= _RECURRING:
            changes = [change for event in compiles if (change := event.program.change)]
            [((kind, line), _)] = Counter((c.kind, c.line) for c in changes).most_common(1)
            example = next(c.text for c in reversed(changes) if (c.kind, c.line) == (kind, line))
            text = f"The step was recompiled {len(compiles)} times. For example, {example}."
            if why := next(filter(None, (event.program.route.refusal for event in compiles)), ""):
                text += f" It cannot be padded to a bucket, since {why}."
            yield Finding("recompile", str(line), seconds(compiles), text, _RECOMPILE_FIXES[kind])


def _never_compiled(recording: Recording) -> Iterator[Finding]:
    late = (
        e for e in recording.events[Kind.INTERPRET] if recording.step_at(e.end) >= _WARM_UP_STEPS
    )
    for line, runs in grouped((run for run in late if run.stack), lambda run: run.line).items():
        if (count := _steps_with(recording, runs)) >= max(_RECURRING, len(recording.steps) // 4):
            text = (
                f"In {count} of {len(recording.steps)} steps this line makes a call that is new, "
                f"such as {(runs[-1].values or {})['new']}. Only what repeats gets compiled."
            )
            # An estimate: compiling such a step usually saves 10% to 50% of its time.
            yield _finding("interpreted", line, seconds(runs) / 4, text)


def _stalls(recording: Recording, stalls: Sequence[Stall]) -> Iterator[Finding]:
    first, last = recording.steps[0].end, recording.steps[-1].end
    fallback_lines = {line for _, line in recording.fallbacks}
    idle: defaultdict[tuple[Line, bool], Counter[Line]] = defaultdict(Counter)
    steps = defaultdict(set)
    for start, end, line, loop in stalls:
        if first <= start < last and line not in fallback_lines:
            place = loop or line, loop is not None
            idle[place][line] += end - start - recording.busy.within(start, end)
            steps[place].add(recording.step_at(end))

    steady = _steady_seconds(recording)
    for (line, is_input), by_line in idle.items():
        lost = by_line.total() / 1e9
        if len(steps[line, is_input]) < _RECURRING or lost <= _NOTABLE * steady:
            continue
        text = f"The device is idle for {lost / steady:.0%} of the time while "
        if is_input:
            [(inner, _)] = by_line.most_common(1)
            where = "" if inner == line else f" Most of that is spent at {inner}."
            yield _finding("slow_input", line, lost, f"{text}the loop waits for a batch.{where}")
        else:
            yield _finding("host_work", line, lost, f"{text}this line runs on the host.")


def _host_bound(recording: Recording) -> Iterator[Finding]:
    """Looks at the final steps, for as far back as each ran only the same large program."""
    steady: list[Event] = []
    for index in reversed(range(_WARM_UP_STEPS, len(recording.steps))):
        own = recording.runs_by_step[index]
        if len(own) != 1 or not own[0].program or own[0].program is not (steady or own)[0].program:
            break
        steady += own
    if len(steady) < _RECURRING or (count := operators_in(steady[0])) < _MANY_OPERATORS:
        return
    rows = recording.step_rows()[-len(steady) :]
    python, device = (sum(row[part] for row in rows) for part in ("python", "device_busy"))
    if python > device and not steady[0].replayed:
        text = (
            f"Python needs {1e3 * python / len(rows):.1f} ms to record the same {count} operators "
            f"at every step, and the device only {1e3 * device / len(rows):.1f} ms to run them."
        )
        yield _finding("host_bound", recording.steps[-1].ended_by.line, python - device, text)


def find(recording: Recording, stalls: Sequence[Stall], shares_cores: bool) -> list[Finding]:
    """All findings, the costliest first. `shares_cores` says that the device is the CPU."""
    if not recording.steps:
        return []
    found = [*_cuts(recording, shares_cores), *_recompiles(recording), *_stalls(recording, stalls)]
    found += _never_compiled(recording)
    found = found or list(_host_bound(recording))
    return sorted(found, key=lambda finding: -finding.time_lost)
