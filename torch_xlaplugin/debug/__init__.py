"""Tools that show what the device is doing."""

from torch_xlaplugin import _dry_run
from torch_xlaplugin._debug import output as _output
from torch_xlaplugin._debug.explanation import explain
from torch_xlaplugin.debug import metrics, profiler

__all__ = ["explain", "metrics", "profiler"]

_output.install()
_dry_run.resume()
