"""Traces a function once, and reuses the trace for later calls."""

from torch_xlaplugin._compat.loops import assume_pure

__all__ = ["assume_pure"]
