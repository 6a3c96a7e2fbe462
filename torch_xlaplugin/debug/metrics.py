"""Counters and metrics, and reports of them in torch_xla's format; usually imported as `met`.

Reading or clearing them first waits for compiles in the background.
"""

from torch_xlaplugin._base import statistics as _statistics
from torch_xlaplugin._debug.metrics import report as _report
from torch_xlaplugin._executor.executor import executor as _executor

__all__ = [
    "clear_all",
    "clear_counters",
    "clear_metrics",
    "counter_names",
    "counter_value",
    "executed_fallback_ops",
    "metric_data",
    "metric_names",
    "metrics_report",
    "short_metrics_report",
]

_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_SHORT_COUNTERS = ("CachedCompile", "MarkStep")


def counter_names() -> list[str]:
    """The names of the counters that have been incremented."""
    _executor.finish_compiles()
    return list(_statistics.counters())


def counter_value(name: str) -> int | None:
    """The value of a counter, or None if it has not been incremented."""
    _executor.finish_compiles()
    return _statistics.counters().get(name)


def metric_names() -> list[str]:
    """The names of the metrics that have samples."""
    _executor.finish_compiles()
    return list(_statistics.metrics())


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """The count, the total in nanoseconds or bytes, and the latest 1,024 (time, value) samples.

    None for a metric that has no sample.
    """
    _executor.finish_compiles()
    return _statistics.metrics().get(name)


def executed_fallback_ops() -> list[str]:
    """The operators that ran on the CPU, as `aten::NAME` or under their own library's name."""
    return [
        name for name in _statistics.counters() if "::" in name and not name.startswith("xla::")
    ]


def clear_counters() -> None:
    """Resets every counter."""
    _executor.finish_compiles()
    _statistics.clear_counters()


def clear_metrics() -> None:
    """Discards the samples and totals of every metric."""
    _executor.finish_compiles()
    _statistics.clear_metrics()


def clear_all() -> None:
    """Resets every counter and metric."""
    clear_counters()
    clear_metrics()


def metrics_report() -> str:
    """Every metric and counter, as text."""
    _executor.finish_compiles()
    return _report()


def short_metrics_report(
    counter_names: list[str] | None = None, metric_names: list[str] | None = None
) -> str:
    """The named counters and metrics, or the main ones, and every CPU fallback, as text."""
    _executor.finish_compiles()
    counters = dict.fromkeys([*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()])
    return _report(metric_names or _SHORT_METRICS, counters)
