"""Named scopes, which every node recorded inside them carries."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import torch

from torch_xlaplugin._base import call_sites, events
from torch_xlaplugin._base.events import Event, Kind
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import steps

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Stack(threading.local):
    def __init__(self) -> None:
        self.scopes: list[tuple[Trace, Event]] = []

    def announce(self) -> None:
        _C.exchange_scope(call_sites.scope_number(tuple(scope.name for _, scope in self.scopes)))


_stack = _Stack()
# The open scopes of all threads, so that a profile that ends inside one can still show it.
unfinished: set[Event] = set()


class Trace:
    """Context manager that names a block in profiles.

    The device operations recorded inside it carry the name, and so do their backward operations.
    Keyword arguments are shown with the block.
    """

    _KIND = Kind.SCOPE

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name, self._values = str(name), kwargs

    def __enter__(self) -> Self:
        if not torch.compiler.is_compiling():
            is_in_step = any(scope.kind is Kind.STEP_SCOPE for _, scope in _stack.scopes)
            kind = Kind.SCOPE if is_in_step else self._KIND
            scope: Event = Event(kind, events.now(), 0, name=self.name, values=self._values)
            _stack.scopes.append((self, scope))
            unfinished.add(scope)
            _stack.announce()
        return self

    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_compiling():
            return
        # Generators and coroutines may leave scopes in another order than they entered them.
        if own := [index for index, (owner, _) in enumerate(_stack.scopes) if owner is self]:
            _, scope = _stack.scopes.pop(own[-1])
            unfinished.discard(scope)
            _stack.announce()
            scope.end = events.now()
            events.publish(scope)


class StepTrace(Trace):
    """Makes a block one step, numbered by `step_num`, and ends it with `mark_step`."""

    _KIND = Kind.STEP_SCOPE

    def __exit__(self, *exception: object) -> None:
        try:
            steps.sync()
        finally:
            super().__exit__(*exception)


def trace_me(scope: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorates a function so that each call is a `Trace`."""
    if callable(scope):
        raise TypeError('trace_me takes a name, as in @trace_me("forward").')

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def traced(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate
