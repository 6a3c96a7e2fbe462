"""Eager mode, in which only what `compile` wraps is gathered into steps."""

from torch_xlaplugin._compat.compiled_steps import compile, eager_mode_context
from torch_xlaplugin._executor.executor import executor as _executor

__all__ = ["compile", "eager_mode", "eager_mode_context", "is_eager_mode"]


def eager_mode(enable: bool) -> None:
    """Starts each operator at its call, as a program of its own, and does not wait for it."""
    _executor.set_eager_mode(enable)


def is_eager_mode() -> bool:
    """Whether `eager_mode` is on."""
    return _executor.eager_mode
