"""Counters and metrics as text, in torch_xla's format."""

from collections.abc import Callable, Iterable

from torch_xlaplugin._base import statistics
from torch_xlaplugin._runtime import client

_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)
_MICROSECONDS_IN = {"d": 864e8, "h": 36e8, "m": 6e7, "s": 1e6, "ms": 1e3}


def _duration(nanoseconds: float) -> str:
    rest, text = nanoseconds / 1e3, ""
    for unit, size in _MICROSECONDS_IN.items():
        count, rest = divmod(rest, size)
        width = 3 if unit == "ms" else 2
        text += f"{int(count):0{width}d}{unit}" if count else ""
    return f"{text}{rest:07.3f}us"


def _size(count: float) -> str:
    units = ("B", "KB", "MB", "GB", "TB", "PB")
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.2f}{units[power]}"


def _formatter(name: str) -> Callable[[float], str]:
    if name.endswith(("Time", "Tracing")):
        return _duration
    return _size if name.endswith("Data") else "{:.2f}".format


def _metric_lines(name: str, metric: statistics.Metric) -> Iterable[str]:
    show = _formatter(name)
    values = sorted(value for _, value in metric.samples)
    yield f"Metric: {name}"
    yield f"  TotalSamples: {metric.calls}"
    yield f"  Accumulator: {show(metric.total)}"
    if (seconds := metric.samples[-1][0] - metric.samples[0][0]) > 0:
        yield f"  ValueRate: {show(sum(values) / seconds)} / second"
        yield f"  Rate: {len(values) / seconds:g} / second"
    marks = (f"{p}%={show(values[p * len(values) // 100])}" for p in _PERCENTILES)
    yield f"  Percentiles: {'; '.join(marks)}"


def report(metrics: Iterable[str] = (), counters: Iterable[str] = ()) -> str:
    """The named metrics and counters as text. An empty list stands for all of its kind."""
    known, values = statistics.metrics(), statistics.counters()
    shown = (name for name in metrics or known if name in known)
    lines = [line for name in shown for line in _metric_lines(name, known[name])]
    lines += [f"Counter: {n}\n  Value: {values[n]}" for n in counters or values if n in values]
    if client.is_started() and client.platform().is_emulated:
        lines.insert(0, f"Platform: {client.platform()}")
    return "".join(f"{line}\n" for line in lines)
