"""The debug output of `PT_XLA_DEBUG`, `XLA_SAVE_TENSORS_FILE` and `XLA_METRICS_FILE`.

A bad value or an unwritable file is reported once, and never stops the script.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch_xlaplugin._base import events, settings
from torch_xlaplugin._base.console import complain, escaped
from torch_xlaplugin._base.events import Kind
from torch_xlaplugin._debug import graphs, metrics
from torch_xlaplugin._executor.compile.programs import Event, Program
from torch_xlaplugin._lowering.selection import portable

_CAUSES = {
    Kind.MARK: "user mark_step",
    Kind.AUTOMATIC: "automatic step after optimizer.step(), in a loop without mark_step",
    Kind.READ: "most likely user code trying to access tensor value before mark_step",
    Kind.SYNCHRONIZE: "user synchronize",
    Kind.FULL: "eager mode, or too many operators or uploads pending without a mark_step",
    Kind.FLUSH: "work left pending before a step, a save or a new call",
}


def _portable_text(program: Program) -> str:
    with portable():
        return program.lower().as_text()


_FORMATS: dict[str, Callable[[Program], str]] = {
    "text": lambda program: graphs.as_text(program.graph, program.sites, program.constants),
    "hlo": lambda program: program.lower().as_text("hlo"),
    "stablehlo": _portable_text,
    "dot": lambda program: graphs.as_dot(program.graph, program.sites),
}


class _File:
    """The file that an environment variable names, or standard error."""

    def __init__(self, variable: str) -> None:
        self._variable, self._given = variable, settings.text(variable) or "STDERR"
        self._path = Path(self._given).expanduser().absolute()
        self._failed = False

    def append(self, text: str) -> None:
        if self._given.upper() in ("STDOUT", "STDERR"):
            print(text, file=getattr(sys, self._given.lower()), flush=True)
        elif not self._failed:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    print(text, file=file)
            except OSError as error:
                self._failed = True
                complain(f"{self._variable}={self._given} cannot be written and is off: {error}")


def _cause(event: Event) -> str:
    call = event.call
    if call and call.name:
        return f"CPU fallback of {call.name}, which needs the values of its arguments"
    return _CAUSES[call.kind if call else Kind.FLUSH]


def _frames(event: Event) -> list[str]:
    stack = event.call.stack if event.call else ()
    return [escaped(f"  {line.function} ({line})") for line in stack]


def _block(title: str, lines: Iterable[str]) -> str:
    framed = ["=" * 80, *lines, "-" * 80, "=" * 80]
    return "".join(f"\n{title} Analysis: {line}" for line in framed)


def _graph_info(event: Event) -> Iterator[str]:
    graph, change = event.program.graph, event.program.change
    if event.kind is Kind.GRAPH and change:
        yield "Difference From Nearest Earlier Graph"
        yield f"  {escaped(change.text)}"
    yield "Graph Info:"
    yield f"  Graph Hash: {graph.hash}"
    yield f"  Number of Graph Inputs: {len(graph.inputs)}"
    yield f"  Number of Graph Outputs: {len(graph.outputs)}"
    yield f"  Number of Graph Nodes: {len(graph.nodes)}"


def _analysis(title: str, event: Event, max_frames: int) -> Iterator[str]:
    yield f"{title} Cause"
    yield f"  {_cause(event)}"
    if values := event.values:
        yield f"Interpreted {values['operators']} operators, because {values['why']}"
        yield from [escaped(f"  {values['new']} at {event.line}")] if event.stack else ()
    else:
        yield from _graph_info(event)
    yield "Python Frame Triggered Execution:"
    frames = _frames(event)
    yield from frames[:max_frames]
    if len(frames) > max_frames:
        yield f"  ... and {len(frames) - max_frames} more"


def _sizes(event: Event) -> Iterator[str]:
    yield f"Compile time: {event.duration / 1e9:.3f} s"
    if memory := event.program.compiled.result().memory_analysis():
        yield f"Graph input size: {memory.argument_size_in_bytes / 2**30:.6f} GB"
        yield f"Graph output size: {memory.output_size_in_bytes / 2**30:.6f} GB"
        yield f"Aliased Input size: {memory.alias_size_in_bytes / 2**30:.6f} GB"
        yield f"Intermediate tensor size: {memory.temp_size_in_bytes / 2**30:.6f} GB"
        yield f"Compiled program size: {memory.generated_code_size_in_bytes / 2**30:.6f} GB"


def _analyses() -> events.Listener | None:
    level = settings.number("PT_XLA_DEBUG_LEVEL", least=0)
    if level is None:
        level = 2 * (settings.text("PT_XLA_DEBUG") == "2" or settings.flag("PT_XLA_DEBUG"))
    if not level:
        return None
    file, max_frames = _File("PT_XLA_DEBUG_FILE"), settings.number("PT_XLA_DEBUG_MAX_FRAME", 0)
    max_frames = 8 if max_frames is None else max_frames

    def listen(event: Event) -> None:
        if event.kind is Kind.GRAPH:
            file.append(_block("Compilation", _analysis("Compilation", event, max_frames)))
        elif event.kind is Kind.COMPILE:
            file.append(_block("Post Compilation", _sizes(event)))
        elif event.kind in events.RUNS and level > 1:
            file.append(_block("Execution", _analysis("Execution", event, max_frames)))

    return listen


def _dumps() -> events.Listener | None:
    if not settings.text("XLA_SAVE_TENSORS_FILE"):
        return None
    given = settings.text("XLA_SAVE_TENSORS_FMT")
    if not (render := _FORMATS.get(given.lower() or "text")):
        known = ", ".join(_FORMATS)
        raise ValueError(f"XLA_SAVE_TENSORS_FMT={given!r} is not a format: use one of {known}.")
    file = _File("XLA_SAVE_TENSORS_FILE")

    def listen(event: Event) -> None:
        if event.kind is Kind.GRAPH:
            head = [f"Graph Hash: {event.program.graph.hash}", f"Cause: {_cause(event)}"]
            file.append("\n".join(f"// {line}" for line in head + _frames(event)))
            file.append(render(event.program) + "\n")

    return listen


def _metrics() -> events.Listener | None:
    if not settings.text("XLA_METRICS_FILE"):
        return None
    file, steps = _File("XLA_METRICS_FILE"), itertools.count(1)

    def listen(event: Event) -> None:
        if event.kind in (Kind.MARK, Kind.AUTOMATIC):
            file.append(f"[MetricsData; step={next(steps)}]\n{metrics.report()}")

    return listen


def install() -> list[events.Listener]:
    """Subscribes and returns a listener for each output that the environment turns on."""
    installed = []
    for make in (_analyses, _dumps, _metrics):
        try:
            if listener := make():
                events.subscribe(listener)
                installed.append(listener)
        except ValueError as error:
            complain(f"{error} This output stays off.")
    return installed
