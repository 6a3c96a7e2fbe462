"""One process for each device; usually imported as `xmp`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xlaplugin._distributed import launcher as _launcher

__all__ = ["MpModelWrapper", "spawn"]


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Like `launch`, on the first `nprocs` devices. It waits, and ignores `join` and `daemon`."""
    _launcher.spawn(fn, args, nprocs, start_method)


class MpModelWrapper:
    """Holds a model that was made before the processes, for each to move to its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._model.to(device)
