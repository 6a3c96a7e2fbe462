"""Records a block of a script, and reports where its time went."""

import contextlib
import json as json_module
import math
import os
import sys
import traceback
from pathlib import Path
from typing import IO, Any

from torch_xlaplugin._base import events
from torch_xlaplugin._base.console import complain
from torch_xlaplugin._base.events import Kind
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._debug import costs, findings, tables
from torch_xlaplugin._debug.analysis import Recording, Row
from torch_xlaplugin._debug.sampler import Sampler, Stall
from torch_xlaplugin._executor.compile.programs import Event
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.shape_summary import Forecast, Summary
from torch_xlaplugin._executor.tiering import interpreting
from torch_xlaplugin._runtime import client

# The forecast for an accelerator looks at this many segments with new calls.
_MAX_LOGS = 128


class explain:  # noqa: N801 (used like a function)
    """Context manager that reports where the time of its block went, and what made steps slow.

    The report is printed to `file`, or standard error, even if the block raises. `json` is a path
    to write it to as well. `peak_flops` is the device's peak in FLOP/s, and is measured if not
    given. Afterwards `report` holds the data, and `str()` gives the tables.
    """

    def __init__(
        self,
        *,
        json: str | os.PathLike[str] | None = None,
        peak_flops: float | None = None,
        file: IO[str] | None = None,
    ) -> None:
        if peak_flops is not None and not 0 < peak_flops < math.inf:
            raise ValueError(f"The peak must be a positive number of FLOP/s, not {peak_flops}.")
        self.report: Row = {}
        self._json = None if json is None else Path(json).expanduser().absolute()
        self._peak, self._file = peak_flops, file
        if self._json:
            # Better to fail now than after an hour of training.
            self._json.parent.mkdir(parents=True, exist_ok=True)
            self._json.open("a").close()

    def __str__(self) -> str:
        return tables.render(self.report) if self.report else "The block has not ended yet."

    def __enter__(self) -> "explain":
        self._events: list[Event] = []
        self._stacks: dict[Any, Any] = {}
        self._process, self._start = os.getpid(), events.now()
        self._shapes, self._logs = Summary(), list[_C.OpLog]()
        executor.summaries.append(self._shapes)
        interpreting.log_listeners.append(self._keep_log)
        events.subscribe(self._listen)
        self._sampler = Sampler()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if os.getpid() != self._process:
            return
        stalls = self._sampler.stop()
        with contextlib.suppress(KeyboardInterrupt):
            executor.settle()
        events.unsubscribe(self._listen)
        executor.summaries.remove(self._shapes)
        interpreting.log_listeners.remove(self._keep_log)
        self.report = self._analyse(stalls, error)
        self._events, self._logs = [], []
        if self._json:
            try:
                self._json.write_text(json_module.dumps(self.report, indent=1) + "\n")
            except OSError as failure:
                complain(f"The report could not be written: {failure}")
        print(f"\n{self}", end="", file=self._file or sys.stderr, flush=True)

    def _listen(self, event: Event) -> None:
        if event.kind is not Kind.SCOPE and os.getpid() == self._process:
            # A long script produces many events. To save memory, equal stacks are shared, and a
            # run keeps only its program.
            event.stack = self._stacks.setdefault(event.stack, event.stack)
            start = max(event.start, self._start)
            is_run = event.kind is Kind.RUN
            self._events.append(
                Event(Kind.RUN, start, event.end, program=event.program) if is_run else event
            )

    def _keep_log(self, log: _C.OpLog) -> None:
        if len(self._logs) < _MAX_LOGS and log.first_rare():
            self._logs.append(log)

    def _find_peak(self, recording: Recording) -> Row | None:
        if self._peak:
            return {"flops_per_second": self._peak, "source": "as stated"}
        if not (programs := {run.program for run in recording.events[Kind.RUN]}):
            return None
        dtype = costs.matmul_dtype(programs)
        try:
            rate = costs.measured_peak(dtype)
        except RuntimeError as failure:  # The script may have ended by filling the device.
            complain(f"The device's peak could not be measured: {failure}")
            return None
        return {"flops_per_second": rate, "source": f"measured with a {dtype} matmul"}

    def _analyse(self, stalls: list[Stall], error: BaseException | None) -> Row:
        recording = Recording(self._events, self._start, events.now())
        platform = client.platform() if client.is_started() else None
        peak = self._find_peak(recording)
        if isinstance(error, SystemExit) and not error.code:
            error = None
        shares_cores = platform is not None and platform.hardware.is_host
        found, shapes, forecast = findings.find(recording, stalls, shares_cores), self._shapes, None
        if platform and platform.is_host and any(each.kind == "interpreted" for each in found):
            shapes = Forecast(self._logs)
            forecast = {"programs": shapes.programs, "compile_time": shapes.compile_seconds}
        return {
            "platform": platform and platform.name,
            "emulated": platform is not None and platform.is_emulated,
            "time": (recording.end - recording.start) / 1e9,
            "error": error and traceback.format_exception_only(error)[-1].strip(),
            "steps": recording.step_rows(),
            "runs": recording.run_rows(),
            "host_reads": recording.read_rows(),
            "fallbacks": recording.fallback_rows(),
            "compiles": recording.compile_rows(),
            "sizes": shapes.sizes(),
            "recompiles": shapes.recompiles(),
            "on_an_accelerator": forecast,
            "programs": recording.program_rows(peak["flops_per_second"] if peak else None),
            "peak": peak,
            "findings": [finding._asdict() for finding in found],
        }
