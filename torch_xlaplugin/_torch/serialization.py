"""Saving xla storages under the CPU's name, so that a file loads without this package."""

import contextlib
import os
from contextvars import ContextVar
from typing import Any

import torch

from torch_xlaplugin._base import files

_as_cpu = ContextVar("as_cpu", default=False)


def tag(storage: Any) -> str | None:
    return "cpu" if _as_cpu.get() and storage.device.type == "xla" else None


def save_as_cpu(data: Any, file: Any) -> None:
    token = _as_cpu.set(True)
    try:
        is_path = isinstance(file, str | os.PathLike)
        with files.replacing(file) if is_path else contextlib.nullcontext(file) as stream:
            torch.save(data, stream)
    finally:
        _as_cpu.reset(token)
