"""Finds where a thread spends the time in which it gives the device nothing to do."""

import dis
import linecache
import re
import sys
import threading
from types import FrameType
from typing import NamedTuple

from torch_xlaplugin._base import call_sites, events
from torch_xlaplugin._base.extension import _C

_INTERVAL_SECONDS = 0.002
_FOR_ITER = dis.opmap["FOR_ITER"]
_DATA = f"{call_sites.TORCH}utils/data/"
_RUNTIME = tuple(
    f"{call_sites.PACKAGE}{layer}/" for layer in ("_lowering", "_runtime", "_executor")
)


class Stall(NamedTuple):
    start: int
    end: int
    line: call_sites.Line  # The innermost line of the user's code.
    loop: call_sites.Line | None  # The line that is waiting for the next item of an iterator.


def _place(frame: FrameType | None) -> tuple[call_sites.Line, call_sites.Line | None] | None:
    """A stack's `Stall.line` and `Stall.loop`. None inside the runtime, which events cover."""
    innermost = loop = None
    loading = False
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(_RUNTIME):
            return None
        loading = loading or code.co_filename.startswith(_DATA)
        if call_sites.is_users(code.co_filename):
            line = call_sites.line_at(frame)
            innermost = innermost or line
            asks = re.search(r"\bnext\(", linecache.getline(line.file, line.number))
            if loading or asks or code.co_code[frame.f_lasti] == _FOR_ITER:
                loop, loading = line, False
        frame = frame.f_back
    return innermost and (innermost, loop)


class Sampler:
    """Samples the stack of the thread that constructs it."""

    def __init__(self) -> None:
        self._stalls: list[Stall] = []
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="xla-explain", daemon=True)
        self._thread.start()

    def stop(self) -> list[Stall]:
        self._stopped.set()
        self._thread.join()
        return self._stalls

    def _run(self) -> None:
        stalls, since, recorded = self._stalls, events.now(), _C.activity()
        while not self._stopped.wait(_INTERVAL_SECONDS):
            now, count = events.now(), _C.activity()
            # The count goes up when an operator starts and when it ends.
            is_idle = count == recorded and count % 2 == 0
            if is_idle and (place := _place(sys._current_frames().get(self._watched))):
                goes_on = stalls and stalls[-1].end == since and stalls[-1][2:] == place
                stalls.append(Stall(stalls.pop().start if goes_on else since, now, *place))
            since, recorded = now, count
