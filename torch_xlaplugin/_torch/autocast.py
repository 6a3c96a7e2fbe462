"""Gives `torch.autocast` the defaults that it had under torch_xla.

There, `torch.autocast("xla")` meant bfloat16, and on a GPU `torch.autocast("cuda")` applied to
xla tensors. Accelerate and many scripts count on both.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

alias: str | None = None  # The platform's `autocast_alias`, once the device has started.
_thread = threading.local()


def set_default_dtype() -> None:
    """torch keeps the default for each thread, and starts each with float16."""
    if not vars(_thread) and not torch.is_autocast_enabled("xla"):
        torch.set_autocast_dtype("xla", torch.bfloat16)
        _thread.has_default = True


def initialize(
    theirs: Callable[..., None],
    self: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    if not torch.compiler.is_compiling():
        set_default_dtype()
    self._is_wanted = enabled
    # XLA needs no CUDA in torch, and a build without it would warn, or refuse bfloat16.
    is_ours_alone = device_type == alias and not getattr(torch, device_type).is_available()
    theirs(self, device_type, dtype, enabled and not is_ours_alone, cache_enabled)


def enter(theirs: Callable[..., Any], self: Any) -> Any:
    if self.device == alias:
        # An autocast that was made before this package was imported has no `_is_wanted`.
        enabled = getattr(self, "_is_wanted", self._enabled)
        self._xla_autocast = torch.autocast("xla", self.fast_dtype, enabled, self._cache_enabled)
        theirs(self._xla_autocast)
    return theirs(self)


def leave(theirs: Callable[..., bool], self: Any, *exception: object) -> bool:
    theirs(self, *exception)
    if xla_autocast := getattr(self, "_xla_autocast", None):
        theirs(xla_autocast, *exception)
    return False
