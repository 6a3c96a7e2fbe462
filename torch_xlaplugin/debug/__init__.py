"""Tools that show what the device is doing: `explain`, counters and metrics, and the profiler."""

from torch_xlaplugin._debug.explanation import explain
from torch_xlaplugin.debug import metrics, profiler

__all__ = ["explain", "metrics", "profiler"]
