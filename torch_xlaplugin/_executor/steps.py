"""The end of a step, and the closures that follow it."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from torch_xlaplugin._executor.executor import executor


class _Closures(threading.local):
    def __init__(self) -> None:
        self.waiting: deque[tuple[Callable[[], object], bool]] = deque()
        self.running: deque[Future[object]] = deque()


_closures = _Closures()
_closure_thread = ThreadPoolExecutor(1, thread_name_prefix="xla-closure")

# A slow closure holds the loop back rather than keeping the tensors of ever more steps alive.
_MAX_RUNNING_CLOSURES = 100


def add_closure(closure: Callable[[], object], run_async: bool) -> None:
    _closures.waiting.append((closure, run_async))


def _start_closures() -> None:
    """Closures added meanwhile, and those queued behind one that raises, wait for the next step."""
    due, _closures.waiting = _closures.waiting, deque()
    try:
        while due:
            closure, run_async = due.popleft()
            if run_async:
                _closures.running.append(_closure_thread.submit(closure))
            else:
                closure()
    finally:
        _closures.waiting.extendleft(reversed(due))


def _finish_closures(leaving: int) -> None:
    """Raises here what an asynchronous closure raised."""
    running = _closures.running
    while running and (len(running) > leaving or running[0].done()):
        running.popleft().result()


@torch.compiler.disable
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Ends the step: starts all pending work as one program, then runs the step closures.

    With `wait`, returns when both have finished.
    """
    executor.mark_step()
    _start_closures()
    _finish_closures(0 if wait else _MAX_RUNNING_CLOSURES)
    if wait:
        executor.wait()
        executor.finish_compiles()


@contextlib.contextmanager
def step() -> Iterator[None]:
    """A context manager or decorator that makes its body one step."""
    executor.run_pending()
    try:
        yield
    finally:
        sync()
