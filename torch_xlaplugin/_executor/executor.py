"""Cuts what is pending and runs it."""

import atexit
import contextlib
import copy
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np
import torch
from jax.stages import Compiled

from torch_xlaplugin._base import call_sites, events, settings, statistics
from torch_xlaplugin._base.console import complain
from torch_xlaplugin._base.events import Kind, observed
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import signals
from torch_xlaplugin._executor.compile import compiler, fitting, targets
from torch_xlaplugin._executor.compile.deferred_warning import DeferredWarning
from torch_xlaplugin._executor.compile.disk_cache import DiskCache
from torch_xlaplugin._executor.compile.programs import Program, ProgramCache, RefusedError
from torch_xlaplugin._executor.flight import Flight, Run
from torch_xlaplugin._executor.recovery import out_of_memory, poison
from torch_xlaplugin._executor.recovery.rollback import roll_back
from torch_xlaplugin._executor.shape_summary import Summary
from torch_xlaplugin._executor.shapes import routing
from torch_xlaplugin._executor.shapes.bucketing import DIRECT, Route
from torch_xlaplugin._executor.tiering import interpreting
from torch_xlaplugin._executor.tiering.execution_mode import ExecutionMode
from torch_xlaplugin._executor.tiering.policy import Policy
from torch_xlaplugin._runtime import client, errors, placements, transfers

# Enough for recording to overlap running. Each further run in flight would only hold memory.
_MAX_IN_FLIGHT = 2


class _AsRefusal:
    """Turns any error into a `RefusedError`. A `contextmanager` would cost more at each step."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            raise RefusedError from error


_as_refusal = _AsRefusal()


@torch.compiler.disable
def refuse_read() -> None:
    line, *_ = *call_sites.stack(), call_sites.UNKNOWN
    raise RuntimeError(
        f"{line} needs the values of an xla tensor, but a graph is being captured, and nothing "
        "runs until it is replayed. Read them after the replay. Operators that fall back to the "
        "CPU, and those whose result's shape depends on values, read too."
    )


class Executor:
    """A singleton, since the trace that it cuts belongs to the process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Orders cuts and runs.
        # Graphs wait here only if a compile or a wait was interrupted.
        self._launches: deque[_C.Launch] = deque()
        self.summaries: list[Summary] = []  # Each is told of every run.
        self.flight, self.mode = Flight(), ExecutionMode()
        # How often the script has ended a step itself, and how often it has asked for a result.
        self.marks = self._reads = 0
        self._eager_debugging = settings.flag("XLA_USE_EAGER_DEBUG_MODE")
        self.set_eager_mode(False)
        self.renew()

    def renew(self) -> None:
        """Makes the caches and the policy anew, as they are in a new process."""
        self.compiler = compiler.Compiler(DiskCache())
        self.programs = ProgramCache(self.compiler)
        self.policy = Policy(self.mode, self.programs)
        self.router = routing.Router()
        self._fit_warning = DeferredWarning()

    def reads(self) -> int:
        return self._reads + _C.eager_reads()

    def set_eager_mode(self, enabled: bool) -> None:
        """Starts each operator as it is recorded, and does not wait for it."""
        self.eager_mode = bool(enabled)
        _C.set_eager(self.eager_mode or self._eager_debugging)

    def _interpret(self, launch: _C.Launch) -> bool:
        if launch.needs_compile or not _C.interprets():
            return False
        if not (why := self.policy.reason_to_interpret(launch, self.flight.is_unawaited())):
            return False
        self.flight.wait()
        try:
            if not interpreting.run(launch, why):
                return False
        except RuntimeError as error:  # It has overwritten its inputs, so there is no rollback.
            launch.fail(errors.translated(error))
            self._launches.popleft()
            raise RefusedError from error
        self.policy.interpreted(launch)
        return True

    def _start(self, launch: _C.Launch) -> None:
        if self._interpret(launch):
            self._launches.popleft()
            return
        known = self.programs.known(launch.key)
        is_eager = self.eager_mode or self._eager_debugging
        is_decided = is_eager or (known and known.accepts(launch.scalars))
        route = DIRECT if is_decided else self.router.route(launch, is_stale=bool(known))
        if isinstance(route, list):
            self._launches.popleft()
            self._launches.extendleft(route[::-1])
            statistics.count("SplitStep")
            return
        self.flight.wait(leaving=_MAX_IN_FLIGHT - 1)
        try:
            found = self._find(launch, route)
        except RefusedError as refusal:
            if not route.bucket:
                raise
            self.router.give_up(launch, f"its padded program failed ({refusal.__cause__})")
            found = self._find(launch, route := Route(is_piece=route.is_piece))
        for summary in self.summaries:
            summary.add_run(launch, route)
            summary.add_program(found[0])
        sizes = [route.bucket.graph.true_sizes(route.registers)] if route.bucket else []
        self._run(launch, *found, sizes)

    def _find(self, launch: _C.Launch, route: Route) -> tuple[Program, Compiled, list[Any] | None]:
        """A program that has room to run, and the launch's inputs if it took them to choose one."""
        launch.pad(route.bucket.padding if route.bucket else None)
        inputs = request = None
        if placements.is_sharded():
            with jax.enable_x64(True), _as_refusal:
                request = targets.request(launch, inputs := launch.inputs())
            request = request._replace(inputs=request.inputs + ((),) * bool(route.bucket))
        program, executable = self.programs.find(launch, launch.scalars, request, route)
        if program.target.host_state:
            with jax.enable_x64(True), _as_refusal:
                inputs = program.target.place(launch, launch.inputs())
        if program.is_large:
            # The CPU allocates as a run is queued, so two large runs would need twice the memory.
            self.flight.wait()
            _C.await_working_memory()
        needs = program.needs
        is_short = out_of_memory.room_if_short(needs, launch.unread_bytes()) is not None
        if needs and (is_short or needs.temporaries > self.mode.budget):
            self.flight.wait()  # The runs in flight hold memory too.
            self._fit(launch, program, needs)
        return program, program.executable or executable, inputs

    def _fit(self, launch: _C.Launch, program: Program, needs: fitting.Needs) -> None:
        """Has the program recompute activations until it fits, or refuses the launch."""

        def room() -> int:
            free = out_of_memory.room_if_short(program.needs, launch.unread_bytes())
            return self.mode.budget if free is None else min(free, self.mode.budget)

        goal, found = min(out_of_memory.agreed_room(needs, room()), self.mode.budget), None
        if needs.temporaries > goal:
            found = program.fit(goal, self.compiler)
        assert program.needs
        if program.needs.temporaries > (left := room()):
            raise RefusedError from out_of_memory.error_of(
                program, left, left == self.mode.budget, found
            )
        if found:
            statistics.count("FittedStep")
            self._fit_warning.set(
                f"To fit in memory, the step that ends here recomputes activations. {found} "
                "Its values stay the same. The counter FittedStep counts such programs."
            )

    def _run(
        self,
        launch: _C.Launch,
        program: Program,
        executable: Compiled,
        inputs: list[Any] | None,
        sizes: list[np.ndarray],
    ) -> None:
        launch.forget_unread()
        graph, packing_plan = program.graph, program.target.packing_plan
        with jax.enable_x64(True), _as_refusal:
            spared = {}
            if arguments := packing_plan and launch.packed_inputs(packing_plan.inputs):
                arguments += sizes
            else:
                inputs = launch.inputs() if inputs is None else inputs
                spared = poison.spared(graph.exact, launch, inputs)
                arguments = program.target.arguments(launch, inputs + sizes)
            if not program.target.announce(executable):
                executable = program.unmerged(self.compiler)
            if program.needs_the_cores:
                _C.pause_openmp()  # Gathering the inputs may have run one of ATen's kernels.
            started = events.now()
            outputs = program.target.start(executable, [*arguments, *program.pack(launch.scalars)])
            if spared:
                outputs = packing_plan.taken_apart(outputs) if packing_plan else outputs
                launch.resolve([spared.get(index, output) for index, output in enumerate(outputs)])
                self.flight.report(next(iter(launch.input_errors().values())))
            elif packing_plan:
                launch.resolve(outputs[1:], packing_plan.buffers(outputs))
            else:
                launch.resolve(outputs)
            self._launches.popleft()
            self.flight.add(Run(launch, program, outputs[-1], started, set(spared)))
        if events.listeners:
            events.emit(Kind.DISPATCH, started, program=program, replayed=launch.has_replay)
        statistics.count("ExecuteComputation")
        if sizes:
            statistics.count("PaddedRun")
        statistics.sample("TensorsGraphSize", len(graph.nodes))
        statistics.sample("InputOutputAliasCount", len(graph.donated))

    def _start_all(self) -> None:
        failure: Exception | None = None
        while self._launches:
            launch = self._launches[0]
            try:
                if failure and launch.input_errors():  # It is a later piece of a long step.
                    raise RefusedError from failure
                self._start(launch)
            except RefusedError as refusal:
                error = refusal.__cause__
                assert isinstance(error, Exception)
                if self._launches and self._launches[0] is launch:
                    roll_back(launch, errors.translated(error), self.compiler)
                    self._launches.popleft()
                failure = failure or error
        if failure:
            self.flight.raised += 1
            raise errors.translated(failure) from failure
        self.programs.recompiles.warning.give()
        self.compiler.warning.give()
        self._fit_warning.give()

    def run_alone(self, launch: _C.Launch) -> list[np.ndarray] | None:
        return interpreting.run_alone(launch, self.programs)

    def _note_if_idle(self) -> None:
        if self.flight.is_idle():
            _C.note_no_runs()

    def _cut(self, may_split: bool, ends_segment: bool = True) -> None:
        client.device()
        if _C.is_capturing_graph():
            return

        def cut_and_start() -> None:
            _C.cut(self._launches, may_split)
            self._start_all()
            if ends_segment and (log := _C.end_segment()):
                interpreting.note(log, self.policy.ran_eagerly(log))

        with self._lock:
            signals.holding(cut_and_start)

    @torch.compiler.disable
    def segment_ended(self, log: _C.OpLog) -> None:
        with self._lock, _C.HeldSignals():
            interpreting.note(log, self.policy.ran_eagerly(log))

    @torch.compiler.disable
    @observed(Kind.FLUSH)
    def catch_up(self) -> bool:
        """Computes the operands of an eagerly dispatched call. False if one has failed."""
        self.flight.wait()
        earlier = self.flight.count_unreported()
        self._cut(may_split=True, ends_segment=False)
        self.flight.wait()
        self._note_if_idle()
        # Raising here could leave an optimizer with half of its state made.
        return self.flight.count_unreported() == earlier

    @torch.compiler.disable
    def run_pending(self, may_split: bool = True) -> None:
        """Starts all pending work, and does not wait. Without `may_split`, this ends a step."""
        if events.listeners:
            observed(Kind.FLUSH if may_split else Kind.AUTOMATIC)(self._cut)(may_split)
        else:
            self._cut(may_split)

    @torch.compiler.disable
    @observed(Kind.FULL)
    def cut_full_trace(self) -> None:
        # The rest of the step would not know that a check of this part has failed.
        waits = self._eager_debugging or _C.has_late_checks()
        self.run_pending()
        if waits:
            self.wait(at_call=self.eager_mode or self._eager_debugging)

    @torch.compiler.disable
    @observed(Kind.READ)
    def raise_failed_checks(self) -> None:
        self._run_and_wait(at_call=True)

    @torch.compiler.disable
    @observed(Kind.MARK)
    def mark_step(self) -> None:
        self.marks += 1
        statistics.count("MarkStep")
        self._cut(may_split=False)
        if self.policy.has_unmarked_work():
            with self._lock, _C.HeldSignals():
                self.policy.step_marked()
        self.flight.raise_unreported()

    @torch.compiler.disable
    @observed(Kind.SYNCHRONIZE)
    def wait(self, at_call: bool = False) -> None:
        """Returns when every run that was started has finished and its metrics are recorded."""
        client.device()
        with self._lock:
            if self._launches:
                signals.holding(self._start_all)
        self.flight.wait()
        self.flight.raise_unreported(at_call)
        self._note_if_idle()

    @torch.compiler.disable
    @observed(Kind.SYNCHRONIZE)
    def finish_compiles(self) -> None:
        """Compiles and waits, since scripts take a wait or a look at metrics to end the warm-up."""
        if client.is_forked():
            return
        with self._lock, _C.HeldSignals():
            self.policy.compile_early()
            self.policy.skip_to_programs()
        for compiled in self.compiler.running.copy():
            signals.wait(lambda seconds: futures.wait([compiled], seconds).done)  # noqa: B023

    def set_flush_denormal(self, theirs: Callable[[bool], bool], mode: bool) -> bool:
        """Wraps `torch.set_flush_denormal`. Work recorded so far runs in the earlier mode."""
        if client.is_started() and not client.is_forked():
            self.run_pending()
            self.settle()
        is_supported = theirs(mode)
        _C.follow_denormal_mode()
        return is_supported

    @torch.compiler.disable
    def note_seeding(self) -> None:
        if _C.interprets() and not client.is_forked():
            if torch.backends.cudnn.deterministic:
                self.run_pending()
            with self._lock:
                self.policy.note_seeding()

    def settle(self) -> None:
        """Waits for the runs in flight. It starts nothing, and raises none of their errors."""
        self.flight.wait()

    def _run_and_wait(self, at_call: bool = False) -> None:
        self._reads += 1
        self.run_pending()
        self.wait(at_call)

    @torch.compiler.disable
    @observed(Kind.SYNCHRONIZE)
    def synchronize(self) -> None:
        self._run_and_wait()
        self.finish_compiles()

    @torch.compiler.disable
    def upload(self, snapshot: np.ndarray, placement: int = 0, counts: bool = True) -> jax.Array:
        with contextlib.suppress(torch.OutOfMemoryError):
            return transfers.upload(snapshot, placement, counts)
        self.flight.wait()  # The runs in flight hold memory too.
        return transfers.upload(snapshot, placement, counts)

    @torch.compiler.disable
    @observed(Kind.READ)
    def buffer_of(self, whole: torch.Tensor, may_be_padded: bool = False) -> jax.Array | np.ndarray:
        """The finished value of a tensor that is the whole of its cell."""
        if _C.is_capturing_graph():
            refuse_read()
        if _C.needs_cut(whole) or _C.has_late_checks():
            self._run_and_wait()
        else:
            self.wait()
        buffer, error = _C.contents(whole, may_be_padded)
        if error is not None:
            raise copy.copy(error)  # The stored one must never gather a traceback.
        return buffer

    @torch.compiler.disable
    @observed(Kind.READ)
    def download(self, whole: torch.Tensor, shape: tuple[int, ...]) -> np.ndarray:
        return transfers.fetch(self.buffer_of(whole, may_be_padded=True), shape)

    def shut_down(self) -> None:
        if client.is_forked() or compiler.stop_all():
            modules = sys.modules.copy()
            ours = (name for name in modules if name.startswith(("jax", "torch_xlaplugin")))
            _C.abandon_at_exit([vars(modules[name]).copy() for name in ours])
        if client.is_forked():
            return
        self.flight.close()
        _C.stop_releasing()
        if error := self.flight.first_unreported():
            complain(f"a step failed and was never read: {error}")


executor = Executor()
atexit.register(executor.shut_down)
