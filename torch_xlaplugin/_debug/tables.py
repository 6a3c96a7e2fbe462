"""Formats the report of `explain` as text."""

import io
import os
import statistics
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_xlaplugin._base.console import escaped
from torch_xlaplugin._debug.analysis import Row

_MAX_ROWS = 10
_Columns = dict[str, tuple[str, Callable[[Any], str]]]


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _scaled(unit: str) -> Callable[[float], str]:
    def show(value: float) -> str:
        power = min((len(str(int(value))) - 1) // 3, 5)
        return f"{value / 1000**power:.1f} {' kMGTP'[power].strip()}{unit}"

    return show


def _text(text: object) -> str:
    here = os.getcwd()
    return escaped(str(text) if here == "/" else str(text).replace(f"{here}/", ""))


def _graph(digest: str) -> str:
    return digest[:8]


_TIME, _LINE = ("Time", _time), ("Line", _text)
_STEPS: _Columns = {
    "step": ("Step", str),
    "time": _TIME,
    "python": ("Python", _time),
    "interpreting": ("Interpreting", _time),
    "compiling": ("Compiling", _time),
    "transfers": ("Transfers", _time),
    "fallbacks": ("Fallbacks", _time),
    "waiting": ("Waiting", _time),
    "device_busy": ("Device busy", _time),
    "device_idle": ("Device idle", _time),
    "runs": ("Runs", "{:g}".format),
}
_TABLES: dict[str, _Columns] = {
    "runs": {
        "cause": ("Cause", _text),
        "line": _LINE,
        "runs": ("Runs", str),
        "per_step": ("A step", "{:.2f}".format),
        "way": ("Mode", _text),
        "why": ("Because", _text),
    },
    "host_reads": {"line": _LINE, "reads": ("Reads", str), "runs": ("Runs", str), "time": _TIME},
    "fallbacks": {
        "operator": ("Operator", _text),
        "line": _LINE,
        "calls": ("Calls", str),
        "time": _TIME,
    },
    "compiles": {
        "step": ("Step", str),
        "graph": ("Graph", _graph),
        "time": _TIME,
        "line": _LINE,
        "difference": ("Difference from the nearest earlier graph", _text),
    },
    "sizes": {
        "size": ("Size that varies", _text),
        "line": _LINE,
        "least": ("From", str),
        "greatest": ("To", str),
        "buckets": ("Buckets", lambda extents: ", ".join(map(str, extents))),
        "padding": ("Padding", "{:.0%}".format),
    },
    "recompiles": {"line": _LINE, "compiles": ("Compiles", str), "cause": ("Cause", _text)},
    "programs": {
        "graph": ("Graph", _graph),
        "operators": ("Operators", str),
        "runs": ("Runs", str),
        "time": ("Device time", _time),
        "flops": ("A run", _scaled("FLOP")),
        "flops_per_second": ("Achieved", _scaled("FLOP/s")),
        "utilisation": ("Of peak", "{:.1%}".format),
        "peak_memory": ("Peak memory", _scaled("B")),
    },
}


def _table(title: str, columns: _Columns, rows: Sequence[Row]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, show in columns.values():
        table.add_column(heading, justify="left" if show in (_text, _graph) else "right")
    for row in rows:
        cells = ("" if row.get(k) is None else show(row[k]) for k, (_, show) in columns.items())
        table.add_row(*map(Text, cells))
    # Wide enough never to wrap a path, so that terminals and editors can make it a link.
    written = io.StringIO()
    Console(file=written, width=10_000, color_system=None, force_jupyter=False).print(table)
    lines = written.getvalue().replace("─", "-").splitlines()
    return "\n".join([title, *(f"  {line}".rstrip() for line in lines)])


def _step_rows(steps: Sequence[Row]) -> list[Row]:
    rows = [step | {"runs": len(step["runs"])} for step in steps]
    if len(rows) <= _MAX_ROWS:
        return rows
    median = {key: statistics.median(row[key] for row in rows[3:]) for key in _STEPS}
    return [*rows[:4], {"step": "..."}, *rows[-2:], median | {"step": "median"}]


def _findings(report: Row) -> Iterator[str]:
    yield "Findings"
    if not report["findings"]:
        few = len(report["steps"]) < 4
        yield "  None, but a loop needs at least four steps to be judged." if few else "  None."
    for rank, finding in enumerate(report["findings"], 1):
        kind, lost = finding["kind"].replace("_", " "), _time(finding["time_lost"])
        yield f"  {rank}. {kind} at {_text(finding['line'])}: about {lost} lost"
        for text in (_text(finding["summary"]), f"Fix: {finding['fix']}"):
            lines = textwrap.wrap(text, 95, break_long_words=False, break_on_hyphens=False)
            yield from (f"     {line}" for line in lines)


def render(report: Row) -> str:
    steps, peak, forecast = report["steps"], report["peak"], report["on_an_accelerator"]
    head = f"{len(steps)} steps in {_time(report['time'])}"
    parts = [f"{head} on {report['platform']}" if report["platform"] else head]
    if report["emulated"]:
        parts[0] += " (emulated, so the times are the CPU's)"
    if report["error"]:
        parts[0] += f", cut short by {escaped(report['error'])}"
    if steps:
        parts.append(_table("Steps", _STEPS, _step_rows(steps)))
    for key, columns in _TABLES.items():
        if rows := report[key]:
            title = key.replace("_", " ").capitalize()
            title += " on an accelerator" * bool(forecast and key in ("sizes", "recompiles"))
            title += f" (the first {_MAX_ROWS} of {len(rows)})" if len(rows) > _MAX_ROWS else ""
            parts.append(_table(title, columns, rows[:_MAX_ROWS]))
    if peak:
        parts[-1] += f"\n  Peak: {_scaled('FLOP/s')(peak['flops_per_second'])}, {peak['source']}."
    if forecast:
        parts.append(
            f"For these steps, an accelerator would compile about {forecast['programs']} programs, "
            f"in an estimated {forecast['compile_time']:.0f} s."
        )
    return "\n\n".join([*parts, "\n".join(_findings(report))]) + "\n"
