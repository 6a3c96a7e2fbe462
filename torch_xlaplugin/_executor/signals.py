"""Lets signal handlers run during long waits, though never inside the executor's own work.

A handler may read tensors, as one that saves a checkpoint does, or raise. So signals are held while
the executor works. A wait that sees one gives up, and the work starts again after the handler.
"""

from collections.abc import Callable

from torch_xlaplugin._base.extension import _C

_POLL_SECONDS = 0.05


class _Signalled(BaseException):
    pass


def wait(has_ended: Callable[[float], object]) -> None:
    """`has_ended(seconds)` waits for at most that long."""
    while not has_ended(_POLL_SECONDS):
        if _C.signals_are_waiting():
            raise _Signalled


def holding(work: Callable[[], None]) -> None:
    """`work` has to be able to go on from wherever one of its waits gives up."""
    while True:
        try:
            with _C.HeldSignals():
                return work()
        except _Signalled:
            pass
