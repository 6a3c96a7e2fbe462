"""Small helpers that scripts for torch_xla import, usually as `xu`."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch_xlaplugin._base import settings as _settings

__all__ = ["SampleGenerator", "check_env_flag", "getenv_as"]


class SampleGenerator:
    """Stands in for a data loader: gives the same `data`, `sample_count` times in each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        self._length = sample_count
        self._own_pass = iter(self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._length)

    def __next__(self) -> Any:
        return next(self._own_pass)


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    """The environment variable `name` converted to `type`, or `defval` if it is not set."""
    if name not in os.environ:
        return defval
    if type is bool:
        return _settings.flag(name)
    try:
        return type(os.environ[name])
    except ValueError as error:
        raise ValueError(f"{name}={os.environ[name]!r}: {error}") from None


def check_env_flag(name: str, default: str = "") -> bool:
    """Whether the environment variable, or else `default`, is 1, true, y, yes or on."""
    return _settings.says_yes(name, default)
