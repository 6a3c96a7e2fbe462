"""Whether this process interprets, compiles, or chooses between the two."""

import contextlib
from collections.abc import Iterator

from torch_xlaplugin._base import settings
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import compiler
from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.passes import pipeline
from torch_xlaplugin._runtime import client, placements, world

_MODES = ("compile", "auto", "interpret")  # In the order of `Execution` in eager_dispatch.h.


def _checked(given: str, name: str) -> str:
    if (mode := str(given).strip().lower()) not in _MODES:
        raise ValueError(f"{name}={given!r} is no execution mode: use auto, compile or interpret.")
    return mode


class ExecutionMode:
    def __init__(self) -> None:
        self.requested: str | None = None
        self.current = "compile"  # Until the device has started.

    def request(self, mode: str) -> None:
        self.requested = _checked(mode, "execution")
        if client.is_started():
            self.apply()

    def apply(self) -> None:
        """Starts the runtime, and takes the requested mode if this process can."""
        selection.disabled(), pipeline.disabled()  # A misspelt name raises now, not in a compile.
        # Dumping needs programs, so it makes "compile" the default.
        dumps = settings.text("XLA_SAVE_TENSORS_FILE") or compiler.is_dumping()
        given = settings.text("XLA_EXECUTION") or ("compile" if dumps else "auto")
        wanted = self.requested or _checked(given, "XLA_EXECUTION")
        is_alone = world.current().size == 1 and not placements.is_spmd()
        is_possible = is_alone and (client.platform().is_host or wanted == "auto")
        self.current = wanted if is_possible else "compile"
        _C.set_execution(_MODES.index(self.current))

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        before = self.requested
        self.request("compile")
        try:
            yield
        finally:
            self.requested = before
            self.apply()
