"""Runs that have been started and have not finished, and the thread that sees them end."""

import copy
import ctypes
import queue
import threading
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from torch_xlaplugin._base import call_sites, events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import signals
from torch_xlaplugin._executor.compile.programs import Event, Program
from torch_xlaplugin._executor.recovery import poison
from torch_xlaplugin._lowering.ir.checks import Check
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.platforms.cpu import aten_calls
from torch_xlaplugin._runtime import errors, peers

# After so long with no run, the memory that CPU runs reuse goes back to the system.
IDLE_SECONDS = 2
_RUNS_BEFORE_TRIM = 3
_ADVICE = "\nThe step ran asynchronously. Set XLA_USE_EAGER_DEBUG_MODE=1 to raise at the call."


class Run(NamedTuple):
    launch: _C.Launch
    program: Program
    status: jax.Array  # Ready when the whole run is.
    started_ns: int
    spared: Collection[int]  # Outputs that keep their earlier value, and so get no poison.


class _Unreported(NamedTuple):
    error: Exception
    run: int  # Counted from 1.
    thread: int | None = None  # The thread whose call failed a check. Only it gets the error.


def _failed_check(operator: str, check: Check, site: int) -> Exception:
    # A loop's check names the operator inside it.
    subject = "" if check.message.startswith("aten::") else f"{operator} "
    where = f"{subject}{check.message}, recorded at {call_sites.decode(site).line}."
    if check.message == aten_calls.FAILED:
        where += f" {_C.kernel_error(operator)}"
    return check.error(where + _ADVICE)


class Flight:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._started = self._finished = self._awaited = 0
        self._last_end_ns = 0
        self.raised = 0  # How many errors have reached the script.
        self._unreported: list[_Unreported] = []  # Guarded by `_changed`.
        self._watcher: threading.Thread | None = None

    def add(self, run: Run) -> None:
        if self._watcher is None:
            if not threading.main_thread().is_alive():
                return self._retire(run)  # At exit, no thread can be started or joined.
            self._watcher = threading.Thread(target=self._watch, name="xla-watch", daemon=True)
            self._watcher.start()
        self._started += 1
        self._queue.put(run)

    def report(self, error: Exception, thread: int | None = None) -> None:
        with self._changed:
            self._unreported.append(_Unreported(error, self._finished + 1, thread))

    def wait(self, leaving: int = 0) -> None:
        """Returns once at most `leaving` of the runs started so far are unfinished."""
        target = self._started - leaving
        if self._finished < target:
            begun = events.now()
            with peers.waiting_for_runs(leaving), self._changed:
                signals.wait(lambda s: self._changed.wait_for(lambda: self._finished >= target, s))
            if events.listeners:
                events.emit(events.Kind.WAIT, begun)
        self._awaited = max(self._awaited, target)

    def _of_this_thread(self) -> list[_Unreported]:
        return [e for e in self._unreported if e.thread in (None, threading.get_native_id())]

    def raise_unreported(self, at_call: bool = False) -> None:
        """Raises this thread's first error since the last call. Others stay with their tensors.

        Only runs that have been waited for count, so that timing does not decide where it raises.
        """
        if not self._unreported:
            return
        with self._changed:
            due = [each for each in self._of_this_thread() if each.run <= self._awaited]
            self._unreported = [each for each in self._unreported if each not in due]
        if due:
            self.raised += 1
            error = copy.copy(due[0].error)  # The stored one must never gather a traceback.
            if at_call and due[0].thread:
                error.args = (str(error).removesuffix(_ADVICE),)
            raise error

    def count_unreported(self) -> int:
        return len(self._of_this_thread())

    def first_unreported(self) -> Exception | None:
        """The first error of any thread that has not been raised."""
        return next((each.error for each in self._unreported), None)

    def is_unawaited(self) -> bool:
        """Whether the script has started a run and not waited for it, however far it has got."""
        return self._awaited < self._started

    def is_idle(self) -> bool:
        return self._finished == self._started and not self._unreported

    def close(self) -> None:
        """Joins the watcher, since a thread inside jaxlib at Python's exit aborts the process."""
        if self._watcher is not None:
            self._queue.put(None)
            self._watcher.join()
            self._watcher = None

    def _next(self) -> Run | None:
        try:
            return self._queue.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            _C.release_working_memory()
        return self._queue.get()

    def _watch(self) -> None:
        while run := self._next():
            try:
                self._retire(run)
            except Exception as error:  # If this thread ended, every later read would wait for it.
                self.report(error)
            del run
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def _retire(self, run: Run) -> None:
        launch, graph = run.launch, run.program.graph.exact
        failure = None
        try:
            # If an output could not be allocated, the conversion alone would wait for ever.
            if isinstance(run.status, jax.Array):
                run.status.block_until_ready()
            status = np.asarray(run.status)
        except Exception as error:
            is_own_message = graph.collectives and not launch.input_errors()
            failure = errors.translated(peers.explained(error) if is_own_message else error)
        end, inherited = events.now(), launch.input_errors()
        if failure is not None:
            launch.fail(failure)
            if not inherited:
                self.report(failure)
        else:
            for output, cause in poison.spread(graph, inherited, {}) if inherited else ():
                if output not in run.spared:
                    launch.poison(output, cause)
            if graph.checks and any(status.tobytes()):
                self._note_failed_checks(run, status)
        self._account(run, end)

    def _note_failed_checks(self, run: Run, status: np.ndarray) -> None:
        # A bucket's own graph would have another run's sizes in its messages.
        launch, graph, sites = run.launch, RecordedGraph(run.launch), run.launch.sites
        threads = dict(zip(dict(graph.checks), launch.threads, strict=True))
        errors: dict[int, Exception] = {}
        for (node, check), failed in zip(graph.checks, status, strict=True):
            if failed and node not in errors:
                errors[node] = _failed_check(graph.nodes[node].call.name, check, sites[node])
                self.report(errors[node], threads[node])
        for output, cause in poison.spread(graph, {}, errors):
            launch.poison(output, cause, has_value=True)

    def _account(self, run: Run, end: int) -> None:
        # The device takes runs in order, so this one began no earlier than the last one ended.
        begun, self._last_end_ns = max(run.started_ns, self._last_end_ns), end
        statistics.sample("ExecuteTime", end - begun)
        run.program.runs += 1
        if run.program.runs == _RUNS_BEFORE_TRIM and run.program.is_large:
            # The interpreter and the first uploads have freed memory that malloc still holds.
            ctypes.CDLL(None).malloc_trim(0)
        if events.listeners:
            events.publish(
                Event(events.Kind.RUN, begun, end, program=run.program, sites=run.launch.sites)
            )
