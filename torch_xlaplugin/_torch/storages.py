"""Replaces what torch does to a storage through its data pointer, which points to no data here."""

import multiprocessing.context
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions

from torch_xlaplugin._runtime import client, world


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def byteswap(theirs: Callable[..., None], storage: torch.UntypedStorage, width: int) -> None:
    if storage.device.type != "xla":
        return theirs(storage, width)
    on_host = _bytes_of(storage).cpu()
    theirs(on_host.untyped_storage(), width)
    _bytes_of(storage).copy_(on_host)


def _is_starting_a_loader_worker() -> bool:
    """Any other process that is sent a tensor may count on sharing it, as in Hogwild training."""
    frame: Any = sys._getframe() if multiprocessing.context.get_spawning_popen() else None
    while frame and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return bool(frame)


def _rebuild(data: np.ndarray, device: str) -> torch.UntypedStorage:
    return torch.from_numpy(data).to(device).untyped_storage()


def reduce(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "xla" or not _is_starting_a_loader_worker():
        return reductions.reduce_storage(storage)
    # A worker cannot open its parent's TPU chip, nor take its place in a job.
    is_free = world.current().size == 1 and not client.platform().is_exclusive
    return _rebuild, (_bytes_of(storage).cpu().numpy(), "xla" if is_free else "cpu")
