"""Lets a gradient scaler start a new step after an error has cut its last one short.

Eager PyTorch raises before `scale`. A late check raises at some later read, such as the scaler's
own, and the scaler would then refuse every later `unscale_` or `step` as a repeated call.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_xlaplugin._executor.executor import executor

# For each scaler, how many errors the executor had raised at its last `scale`.
_seen: weakref.WeakKeyDictionary[torch.amp.GradScaler, int] = weakref.WeakKeyDictionary()


def scale(theirs: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled() and not torch.compiler.is_compiling():
        count = executor.flight.raised
        if _seen.get(scaler, count) != count:
            scaler._per_optimizer_states.clear()
        _seen[scaler] = count
    return theirs(scaler, outputs)
