"""Timed events for profilers and reports. Hot paths check `listeners` before they emit one."""

import enum
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

from torch_xlaplugin._base import call_sites
from torch_xlaplugin._base.extension import _C

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Program = TypeVar("_Program")  # The executor's Program, which this layer cannot import.

# csrc/aten/statistics.h reads the same clock.
now = time.perf_counter_ns


class Kind(enum.StrEnum):
    # Calls into the executor, each of which may cut what is pending.
    MARK = "mark_step"
    AUTOMATIC = "automatic step"
    READ = "host read"
    SYNCHRONIZE = "synchronize"
    FULL = "full trace"
    FLUSH = "flush"

    # What happens inside such a call.
    GRAPH = "new graph"
    COMPILE = "compile"
    DISPATCH = "dispatch"
    INTERPRET = "interpret"  # `Event.values` has "operators", "why" and sometimes "new".
    WAIT = "wait for device"
    UPLOAD = "transfer to device"
    DOWNLOAD = "transfer from device"

    RUN = "run"
    FALLBACK = "CPU fallback"
    OPTIMIZER = "optimizer step"
    SCOPE = "scope"
    STEP_SCOPE = "step scope"


CALLS = frozenset({Kind.MARK, Kind.AUTOMATIC, Kind.READ, Kind.SYNCHRONIZE, Kind.FULL, Kind.FLUSH})
RUNS = frozenset({Kind.DISPATCH, Kind.INTERPRET})


@dataclass(slots=True, eq=False)
class Event(Generic[_Program]):
    kind: Kind
    start: int
    end: int
    thread: int = field(default_factory=threading.get_ident)
    name: str = ""  # The scope's name, or the operator whose CPU fallback is running.
    stack: call_sites.Stack = ()
    call: "Event[_Program] | None" = None  # The enclosing call into the executor.
    program: _Program = None  # type: ignore[assignment]  # For GRAPH, COMPILE, DISPATCH and RUN.
    sites: list[int] | None = None  # The call site of each node of a run.
    replayed: bool = False  # Whether a dispatch replays a captured graph.
    values: dict[str, Any] | None = None  # Details of a scope or of an interpreted run.

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def line(self) -> call_sites.Line:
        return self.stack[0] if self.stack else call_sites.UNKNOWN


class _Open(threading.local):
    call: Event | None = None


Listener = Callable[[Event], None]

listeners: list[Listener] = []
_lock = threading.Lock()
_open = _Open()


def subscribe(listener: Listener) -> None:
    with _lock:
        _collect_fallbacks()
        listeners.append(listener)
        _C.set_watched(True)


def unsubscribe(listener: Listener) -> None:
    with _lock:
        _collect_fallbacks()
        listeners[:] = [other for other in listeners if other != listener]
        _C.set_watched(bool(listeners))


def publish(event: Event) -> None:
    for listener in listeners.copy():
        listener(event)


def emit(kind: Kind, start: int, **details: Any) -> None:
    """Publishes an event that began at `start` and ends now."""
    publish(Event(kind, start, now(), call=_open.call, **details))


def _collect_fallbacks() -> None:
    for name, start, end, thread, site in _C.take_fallbacks():
        publish(Event(Kind.FALLBACK, start, end, thread, name, (call_sites.decode(site).line,)))


def observed(kind: Kind) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Publishes each outermost call of a function as an event, the `call` of those inside it."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not listeners or _open.call:
                return function(*args, **kwargs)
            _collect_fallbacks()
            call: Event = Event(kind, 0, 0, name=_C.current_fallback(), stack=call_sites.stack())
            call.start = now()
            try:
                _open.call = call
                return function(*args, **kwargs)
            finally:
                _open.call = None
                call.end = now()
                publish(call)

        return wrapper

    return decorate
