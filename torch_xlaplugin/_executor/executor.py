"""Cuts what is pending and runs it."""

import atexit
import contextlib
import copy
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures

import jax
import numpy as np
import torch

from torch_xlaplugin._base import call_sites, events, settings, statistics
from torch_xlaplugin._base.console import complain
from torch_xlaplugin._base.events import Kind, observed
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import (
    compiler,
    interpreting,
    joins,
    partitioning,
    poison,
    policy,
    programs,
    recompiles,
    retries,
    shortage,
    signals,
)
from torch_xlaplugin._executor.flight import Flight, Run
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._runtime import client, errors, placements, transfers

# Enough for recording to overlap running. Each further run in flight would only hold memory.
_MAX_IN_FLIGHT = 2

# Orders cuts and runs. Graphs wait in `_launches` only if a compile or a wait was interrupted.
_lock = threading.RLock()
_launches: deque[_C.Launch] = deque()
_flight = Flight()

# How often the program has ended a step itself, and how often it has asked for a result.
marks = 0
_reads = 0

_eager_debugging = settings.flag("XLA_USE_EAGER_DEBUG_MODE")
_C.set_eager(_eager_debugging)
eager_mode = False


def reads() -> int:
    return _reads + _C.reads_at_once()


def errors_raised() -> int:
    """How many errors have come later than the call that caused them."""
    return _flight.raised


def set_eager_mode(enabled: bool) -> None:
    """Starts each operator as it is recorded, and does not wait for it."""
    global eager_mode
    eager_mode = bool(enabled)
    _C.set_eager(eager_mode or _eager_debugging)


class _AsRefusal:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            raise programs.RefusedError from error


_as_refusal = _AsRefusal()


def _join_on_host(launch: _C.Launch) -> bool:
    if eager_mode or not (graph := joins.find(launch)):
        return False
    _flight.wait()
    if launch.input_errors():
        return False
    with _as_refusal:
        outputs = joins.run(launch, graph)
    launch.resolve(outputs)
    _launches.popleft()
    return True


def _interpret(launch: _C.Launch) -> bool:
    if launch.needs_compile or not (why := policy.reason_to_interpret(launch)):
        return False
    _flight.wait()
    try:
        if not interpreting.run(launch, why):
            return False
    except RuntimeError as error:  # It has already written to what it replaces.
        launch.fail(errors.translated(error))
        _launches.popleft()
        raise programs.RefusedError from error
    _launches.popleft()
    return True


def _start(launch: _C.Launch) -> None:
    if _interpret(launch) if _C.interprets() else _join_on_host(launch):
        return
    _flight.wait(leaving=_MAX_IN_FLIGHT - 1)
    inputs = request = None
    if placements.is_sharded():
        with jax.enable_x64(True), _as_refusal:
            request = partitioning.request(launch, inputs := launch.inputs())
    bits = launch.scalars
    program, executable = programs.find(launch, bits, request)
    if program.is_large:  # The CPU allocates for a run as it is queued, so it would need two sets.
        _flight.wait()
        _C.await_working_memory()
    if shortage.find(program.needs, launch.unread_bytes()):
        _flight.wait()  # The runs in flight hold memory too.
        if error := shortage.find(program.needs, launch.unread_bytes()):
            raise programs.RefusedError from error
    launch.forget_unread()
    graph, bundling = program.graph, program.target.bundling
    with jax.enable_x64(True), _as_refusal:
        spared = {}
        if not (arguments := bundling and launch.bundled_inputs(bundling.inputs)):
            inputs = launch.inputs() if inputs is None else inputs
            spared = poison.spared(graph, launch, inputs)
            arguments = program.target.arguments(launch, inputs)
        program.target.announce(executable)
        started = events.now()
        outputs = program.target.start(executable, [*arguments, *program.pack(bits)])
        if spared:
            outputs = bundling.taken_apart(outputs) if bundling else outputs
            launch.resolve([spared.get(index, output) for index, output in enumerate(outputs)])
            _flight.report(next(iter(launch.input_errors().values())))
        elif bundling:
            launch.resolve(outputs[1:], bundling.bundles(outputs))
        else:
            launch.resolve(outputs)
        _launches.popleft()
        _flight.add(Run(launch, program, outputs[-1], started, set(spared)))
    if events.listeners:
        events.emit(Kind.DISPATCH, started, program=program, replayed=launch.has_replay)
    statistics.count("ExecuteComputation")
    statistics.sample("TensorsGraphSize", len(graph.nodes))
    statistics.sample("InputOutputAliasCount", len(graph.donated))


def _refuse(launch: _C.Launch, error: Exception) -> None:
    """What it would have overwritten stays, unless a run that failed at its start has taken it."""
    graph = Graph(launch)
    # Other ranks may have sent their messages, so the token has to show the failure.
    taken = {~node.operands[0] for node in graph.collectives[:1]}
    with contextlib.suppress(torch.OutOfMemoryError):  # Of an upload, so no run has started.
        inputs = enumerate(launch.inputs() if graph.donated else ())
        taken |= {index for index, x in inputs if isinstance(x, jax.Array) and x.is_deleted()}
    wanted = launch.roll_back(taken)
    is_shortage = isinstance(error, torch.OutOfMemoryError)
    kept = shortage.results_before(graph, launch, wanted) if is_shortage else {}
    launch.resolve([kept.get(output) for output in range(len(graph.outputs))])
    for output in range(len(graph.outputs)):
        if output not in kept:
            launch.poison(output, error)


def _start_all() -> None:
    failure: Exception | None = None
    while _launches:
        launch = _launches[0]
        try:
            if failure and launch.input_errors():  # It is a later piece of a long step.
                raise programs.RefusedError from failure
            _start(launch)
        except programs.RefusedError as refusal:
            error = refusal.__cause__
            assert isinstance(error, Exception)
            if _launches and _launches[0] is launch:
                _refuse(launch, errors.translated(error))
                _launches.popleft()
            failure = failure or error
    if failure:
        _flight.raised += 1
        raise errors.translated(failure) from failure
    if recompiles.due:
        recompiles.warn()
    if retries.due:
        retries.warn()


def _note_if_idle() -> None:
    if _flight.is_idle():
        _C.note_no_runs()


def _cut(may_split: bool, ends_segment: bool = True) -> None:
    client.device()
    if _C.is_capturing_graph():
        return

    def cut_and_start() -> None:
        _C.cut(_launches, may_split)
        _start_all()
        if ends_segment and (tape := _C.end_segment()):
            interpreting.note(tape)

    with _lock:
        signals.holding(cut_and_start)


@torch.compiler.disable
def segment_ended(tape: _C.Tape) -> None:
    with _lock, _C.HeldSignals():
        interpreting.note(tape)


@torch.compiler.disable
@observed(Kind.FLUSH)
def catch_up() -> bool:
    """For a call that runs at once and needs earlier results. False if one of them has failed."""
    _flight.wait()
    earlier = _flight.count_unreported()
    _cut(may_split=True, ends_segment=False)
    _flight.wait()
    _note_if_idle()
    # Raising here could leave an optimizer with half of its state made.
    return _flight.count_unreported() == earlier


@torch.compiler.disable
def run_pending(may_split: bool = True) -> None:
    """Starts all that is pending, and does not wait for it. What may not be split is a step."""
    if events.listeners:
        observed(Kind.FLUSH if may_split else Kind.AUTOMATIC)(_cut)(may_split)
    else:
        _cut(may_split)


@torch.compiler.disable
@observed(Kind.FULL)
def cut_full_trace() -> None:
    # The rest of the step would not know that a check of this part has failed.
    waits = _eager_debugging or _C.has_late_checks()
    run_pending()
    if waits:
        wait(at_call=eager_mode or _eager_debugging)


@torch.compiler.disable
@observed(Kind.READ)
def raise_failed_checks() -> None:
    _run_and_wait(at_call=True)


@torch.compiler.disable
@observed(Kind.MARK)
def mark_step() -> None:
    global marks
    marks += 1
    statistics.count("MarkStep")
    _cut(may_split=False)
    if policy.has_unmarked_work():
        with _lock, _C.HeldSignals():
            policy.step_marked()
    _flight.raise_unreported()


@torch.compiler.disable
@observed(Kind.SYNCHRONIZE)
def wait(at_call: bool = False) -> None:
    """Returns when every run that was started has finished and its metrics are recorded."""
    client.device()
    with _lock:
        if _launches:
            signals.holding(_start_all)
    _flight.wait()
    _flight.raise_unreported(at_call)
    _note_if_idle()


@torch.compiler.disable
@observed(Kind.SYNCHRONIZE)
def finish_compiles() -> None:
    """For whoever takes a wait, or a look at the metrics, to mean that warming up is over."""
    if client.is_forked():
        return
    with _lock, _C.HeldSignals():
        policy.give_head_start()
        policy.skip_to_programs()
    for compiled in compiler.running.copy():
        signals.wait(lambda seconds: futures.wait([compiled], seconds).done)  # noqa: B023


def set_flush_denormal(theirs: Callable[[bool], bool], mode: bool) -> bool:
    """What has been recorded so far runs as it would have before the change."""
    if client.is_started() and not client.is_forked():
        run_pending()
        settle()
    is_supported = theirs(mode)
    _C.follow_denormal_mode()
    return is_supported


@torch.compiler.disable
def note_seeding() -> None:
    if _C.interprets() and not client.is_forked():
        if torch.backends.cudnn.deterministic:
            run_pending()
        with _lock:
            policy.note_seeding()


def settle() -> None:
    """Waits for the runs in flight. It starts nothing, and raises none of their errors."""
    _flight.wait()


def _run_and_wait(at_call: bool = False) -> None:
    global _reads
    _reads += 1
    run_pending()
    wait(at_call)


@torch.compiler.disable
@observed(Kind.SYNCHRONIZE)
def synchronize() -> None:
    _run_and_wait()
    finish_compiles()


@torch.compiler.disable
def upload(snapshot: np.ndarray, placement: int = 0, counts: bool = True) -> jax.Array:
    with contextlib.suppress(torch.OutOfMemoryError):
        return transfers.upload(snapshot, placement, counts)
    _flight.wait()  # The runs in flight hold memory too.
    return transfers.upload(snapshot, placement, counts)


@torch.compiler.disable
def refuse_read() -> None:
    line, *_ = *call_sites.stack(), call_sites.UNKNOWN
    raise RuntimeError(
        f"{line} needs the values of an xla tensor, but a graph is being captured, and nothing "
        "runs until it is replayed. Read them after the replay. Operators that fall back to the "
        "CPU, and those whose result's shape depends on values, read too."
    )


@torch.compiler.disable
@observed(Kind.READ)
def buffer_of(whole: torch.Tensor) -> jax.Array | np.ndarray:
    """The finished value of a tensor that is the whole of its cell."""
    if _C.is_capturing_graph():
        refuse_read()
    if _C.needs_cut(whole) or _C.has_late_checks():
        _run_and_wait()
    else:
        wait()
    buffer, error = _C.contents(whole)
    if error is not None:
        raise copy.copy(error)  # The stored one must never gather a traceback.
    return buffer


@torch.compiler.disable
@observed(Kind.READ)
def download(whole: torch.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return transfers.fetch(buffer_of(whole), shape)


@atexit.register
def _shut_down() -> None:
    if client.is_forked() or compiler.stop_all():
        ours = (
            m
            for name, m in sys.modules.copy().items()
            if name.startswith(("jax", "torch_xlaplugin"))
        )
        _C.abandon_at_exit([vars(module).copy() for module in ours])
    if client.is_forked():
        return
    _flight.close()
    _C.stop_releasing()
    if error := _flight.first_unreported():
        complain(f"a step failed and was never read: {error}")
