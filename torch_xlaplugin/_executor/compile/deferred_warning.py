"""A warning that waits until its step has started.

A filter that makes warnings errors then cannot fail the step.
"""

import warnings

from torch_xlaplugin._base import call_sites


class DeferredWarning:
    """Warns once, with the first text that was set."""

    def __init__(self) -> None:
        self._text, self._is_given = "", False

    def set(self, text: str) -> None:
        self._text = self._text or text

    def give(self) -> None:
        if self._text and not self._is_given:
            self._is_given = True
            line, *_ = *call_sites.stack(), call_sites.UNKNOWN
            warnings.warn_explicit(self._text, UserWarning, line.file, line.number)
