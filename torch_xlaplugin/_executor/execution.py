"""Whether this process interprets, compiles, or chooses between the two."""

import contextlib
from collections.abc import Iterator

from torch_xlaplugin._base import settings
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.platforms.cpu import aten_calls
from torch_xlaplugin._runtime import client, placements, world

_WAYS = ("compile", "auto", "interpret")  # In the order of `Execution` in csrc/aten/at_once.h.

_asked: str | None = None
current = "compile"  # Until the device has started.


def _checked(given: str, name: str) -> str:
    if (way := str(given).strip().lower()) not in _WAYS:
        raise ValueError(f"{name}={given!r} is not a way to run: use auto, compile or interpret.")
    return way


def ask_for(way: str) -> None:
    global _asked
    _asked = _checked(way, "execution")
    if client.is_started():
        settle()


def settle() -> None:
    """Starts the runtime, and takes the way that was asked for if this process can."""
    global current
    selection.disabled()  # A misspelt name is an error now, and not at the first compile.
    # Whoever wants programs dumped wants there to be some.
    dumps = settings.text("XLA_SAVE_TENSORS_FILE") or "--xla_dump_to" in settings.text("XLA_FLAGS")
    default = "compile" if dumps else "auto"
    wanted = _asked or _checked(settings.text("XLA_EXECUTION") or default, "XLA_EXECUTION")
    is_alone = world.current().size == 1 and not placements.is_spmd()
    current = wanted if is_alone and client.platform().is_host else "compile"
    aten_calls.is_available = client.platform().is_host
    _C.set_execution(_WAYS.index(current))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    global _asked
    before = _asked
    ask_for("compile")
    try:
        yield
    finally:
        _asked = before
        settle()
