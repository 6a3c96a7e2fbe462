"""Runs that have been started and have not finished, and the thread that sees them end."""

import copy
import ctypes
import queue
import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from torch_xlaplugin._base import call_sites, events, statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import signals
from torch_xlaplugin._executor.programs import Event, Program
from torch_xlaplugin._executor.rescue import Undo
from torch_xlaplugin._lowering.checks import Check
from torch_xlaplugin._lowering.platforms.cpu import aten_calls
from torch_xlaplugin._runtime import errors, peers

# After so long with no run, the CPU's working memory goes back to the system.
IDLE_SECONDS = 2
_RUNS_TO_SETTLE = 3


class Run(NamedTuple):
    launch: _C.Launch
    program: Program
    status: jax.Array  # Ready when the whole run is.
    started_ns: int
    eager: bool
    undos: Sequence[Undo]
    spared: Collection[int]  # Outputs that hold what they would have overwritten.


def _failed_check(operator: str, check: Check, site: int, eager: bool) -> Exception:
    advice = "\nThe step ran asynchronously. Set XLA_USE_EAGER_DEBUG_MODE=1 to raise at the call."
    # A loop's check names the operator inside it.
    subject = "" if check.message.startswith("aten::") else f"{operator} "
    where = f"{subject}{check.message}, recorded at {call_sites.decode(site).line}."
    if check.message == aten_calls.FAILED:
        where += f" {_C.kernel_error(operator)}"
    return check.error(where if eager else where + advice)


class Flight:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._started = self._finished = 0
        self._last_end_ns = 0
        self._unreported: deque[Exception] = deque()
        self._due: deque[Undo] = deque()
        self._last: tuple[_C.Launch, frozenset[int]] | None = None
        self._watcher: threading.Thread | None = None

    def add(self, run: Run) -> None:
        if self._watcher is None:
            if not threading.main_thread().is_alive():
                return self._retire(run)  # At exit, no thread can be started or joined.
            self._watcher = threading.Thread(target=self._watch, name="xla-watch", daemon=True)
            self._watcher.start()
        self._started += 1
        self._last = run.launch, run.program.graph.spoilage.exposed
        self._queue.put(run)

    def may_spoil(self, launch: _C.Launch) -> bool:
        """Whether the latest run is unfinished, and might spoil an input of `launch`."""
        if self._last is None or self._finished == self._started:
            return False
        earlier, exposed = self._last
        if earlier.input_errors():
            return True
        return bool(exposed) and not exposed.isdisjoint(launch.taken_from(earlier))

    def report(self, error: Exception, undos: Sequence[Undo]) -> None:
        self._due += undos
        self._unreported.append(error)

    def wait(self, leaving: int = 0) -> None:
        """Returns once at most `leaving` of the runs started so far are unfinished."""
        target = self._started - leaving
        if self._finished < target:
            begun = events.now()
            with peers.waiting_for_runs(leaving), self._changed:
                signals.wait(lambda s: self._changed.wait_for(lambda: self._finished >= target, s))
            if events.listeners:
                events.emit(events.Kind.WAIT, begun)

    def raise_unreported(self) -> None:
        """Raises the first error since the last call. Later ones stay with their tensors."""
        if self._unreported:
            error = self._unreported[0]
            self._unreported.clear()
            while self._due:
                self._due.popleft().action()
            raise copy.copy(error)  # The stored one must never gather a traceback.

    def has_unreported(self) -> bool:
        return bool(self._unreported)

    def is_idle(self) -> bool:
        return self._finished == self._started and not self._unreported

    def close(self) -> None:
        """A thread that is inside jaxlib when the interpreter ends aborts the process."""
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
            self._retire(run)
            del run
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def _retire(self, run: Run) -> None:
        launch, graph = run.launch, run.program.graph
        failure = None
        try:
            # If an output could not be allocated, the conversion alone would wait for ever.
            if isinstance(run.status, jax.Array):
                run.status.block_until_ready()
            status = np.asarray(run.status)
        except Exception as error:
            is_own_message = graph.collectives and not launch.input_errors()
            failure = errors.translated(peers.explained(error) if is_own_message else error)
        # The device takes runs in order, so this one began no earlier than the last one ended.
        end = events.now()
        begun, self._last_end_ns = max(run.started_ns, self._last_end_ns), end
        statistics.sample("ExecuteTime", end - begun)
        run.program.run_times.append(end - begun)
        if len(run.program.run_times) == _RUNS_TO_SETTLE and run.program.is_large:
            ctypes.CDLL(None).malloc_trim(0)  # Of what the interpreter and the first uploads left.
        if events.listeners:
            events.publish(
                Event(events.Kind.RUN, begun, end, program=run.program, sites=launch.sites)
            )
        inherited = launch.input_errors()
        if failure is not None:
            launch.fail(failure)
            self._unreported += [] if inherited else [failure]
        elif inherited or (graph.checks and any(status.tobytes())):
            own: dict[int, Exception] = {}
            sites = launch.sites
            for (node, check), failed in zip(graph.checks, status, strict=False):
                if failed and node not in own:
                    name = graph.nodes[node].call.name
                    own[node] = _failed_check(name, check, sites[node], run.eager)
            for output, cause in graph.spoilage.spread(inherited, own):
                if output not in run.spared:
                    launch.poison(output, cause)
            self._due += (u for u in run.undos if graph.spoilage.stops_before(u.checks, own))
            self._unreported += own.values()
