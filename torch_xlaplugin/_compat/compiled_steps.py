"""`torch_xlaplugin.compile`: a function or block as one step, also in eager mode."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_xlaplugin._base import events
from torch_xlaplugin._executor import steps
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir.recorded import Graph


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    """Sets eager mode for a block, and gives the earlier setting."""
    before = executor.eager_mode
    executor.set_eager_mode(enable)
    try:
        yield before
    finally:
        executor.set_eager_mode(before)


@contextlib.contextmanager
def _graphs_run(watching: bool) -> Iterator[list[Graph]]:
    """The graphs that this thread starts in the block."""
    graphs: list[Graph] = []
    thread = threading.get_ident()

    def note(event: events.Event) -> None:
        if event.kind is events.Kind.DISPATCH and event.thread == thread:
            graphs.append(event.program.graph)

    with contextlib.ExitStack() as stack:
        if watching:
            events.subscribe(note)
            stack.callback(events.unsubscribe, note)
            stack.enter_context(executor.mode.compiling())  # Eager dispatch records no graph.
        yield graphs


@dataclass
class _Step:
    name: str
    full_graph: bool
    limit: int | None
    _seen: set[Graph] = field(default_factory=set)
    _open: list[contextlib.AbstractContextManager[None]] = field(default_factory=list)

    @contextlib.contextmanager
    def _once(self) -> Iterator[None]:
        executor.run_pending()
        watching = self.full_graph or self.limit is not None
        with eager_mode_context(False), _graphs_run(watching) as graphs, steps.step():
            yield
            was_cut = bool(graphs)
        if self.full_graph and was_cut:
            raise RuntimeError(
                f"{self.name} has full_graph=True, but a read, a fallback or a sync inside it ran "
                "part of the step early. PT_XLA_DEBUG=1 shows the line."
            )
        if self.limit is not None:
            self._seen.update(graphs)
            if len(self._seen) > self.limit:
                raise RuntimeError(
                    f"{self.name} has run {len(self._seen)} different graphs, but may run only "
                    f"{self.limit}. PT_XLA_DEBUG=1 shows what changes."
                )

    def __enter__(self) -> None:
        block = self._once()
        block.__enter__()
        self._open.append(block)

    def __exit__(self, *exception: Any) -> bool | None:
        return self._open.pop().__exit__(*exception)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # A module's attributes are not copied: they would go stale.
        @functools.wraps(function, updated=())
        def as_step(*args: Any, **kwargs: Any) -> Any:
            with self._once():
                return function(*args, **kwargs)

        return as_step


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    num_different_graphs_allowed: int | None = None,
) -> Any:
    """Makes each call of `f` one step. With no `f`, gives a decorator and context manager.

    With `full_graph`, it is an error if something cuts the step. With `max_different_graphs`, or
    its older name, it is an error to run more graphs than that. Either is raised after the step.
    """
    limit = num_different_graphs_allowed if max_different_graphs is None else max_different_graphs
    step = _Step(name or str(getattr(f, "__name__", "A compiled step")), full_graph, limit)
    return step if f is None else step(f)
