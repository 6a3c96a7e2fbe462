"""Says how a new graph differs from the nearest earlier one, and warns of a loop of compiles."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from torch_xlaplugin._base import call_sites
from torch_xlaplugin._executor.compile.deferred_warning import DeferredWarning
from torch_xlaplugin._lowering.ir.printing import arguments_of, type_of
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph

# A healthy line compiles a few times: before optimizer state exists, when numbers start to change,
# for a last short batch, and for each of a few buckets.
_TOLERATED = 10


class Change(NamedTuple):
    kind: Literal["shape", "number", "argument", "operators", "outputs", "evicted"]
    text: str
    line: call_sites.Line


class _Seen(NamedTuple):
    graph: RecordedGraph
    sites: Sequence[call_sites.Site]
    constants: Sequence[np.generic]
    stack: call_sites.Stack  # Where the script caused the compile.
    operators: Counter[tuple[str, call_sites.Line]]
    streak: int = 0  # Recompiles from this stack that led up to it.


def _likeness(old: _Seen, new: _Seen) -> tuple[float, bool, int]:
    shared = (old.operators & new.operators).total() / (old.operators | new.operators).total()
    inputs = sum(a == b for a, b in zip(old.graph.inputs, new.graph.inputs, strict=False))
    return shared, old.graph is new.graph, inputs


def _changed_number(old: _Seen, new: _Seen, fixed: Sequence[int]) -> Change | None:
    for index in fixed:
        before, after = old.constants[index], new.constants[index]
        if before.tobytes() != after.tobytes():
            at = next(i for i, node in enumerate(new.graph.nodes) if index < node.scalars.stop)
            name, line = new.graph.nodes[at].call.name, new.sites[at].line
            text = f"a number in {name} changed from {before} to {after}, at {line}"
            return Change("number", f"{text}; it is an input from now on", line)
    return None


def _changed_node(old: _Seen, new: _Seen, index: int) -> Change | None:
    before, after, line = old.graph.nodes[index], new.graph.nodes[index], new.sites[index].line
    name = after.call.name
    if before.call.name != name:
        was = f"{before.call.name} at {old.sites[index].line}"
        return Change("operators", f"operator {index} is {name} at {line}, and was {was}", line)
    if before.operands != after.operands:
        return Change("operators", f"{name} at {line} reads other tensors than before", line)
    for value, a, b in zip(after.operands, before.call.operands, after.call.operands, strict=True):
        if value < 0 and a != b:
            was, now = (str(list(s.shape)) if a.dtype == b.dtype else type_of(s) for s in (a, b))
            text = f"input {~value} changed from {was} to {now}, first used at {line}"
            return Change("shape", text, line)
    if before.call.results != after.call.results:
        was, now = (", ".join(map(type_of, node.call.results)) for node in (before, after))
        return Change("shape", f"the result of {name} changed from {was} to {now}, at {line}", line)
    if before.call is after.call or before.call == after.call:
        return None
    was, now = arguments_of(before), arguments_of(after)
    what = (
        f"from {name}({was}) to {name}({now})" if was != now else f"{name}'s strides or precision"
    )
    return Change("argument", f"a call changed {what}, at {line}", line)


def _difference(old: _Seen, new: _Seen, fixed: Sequence[int]) -> Change:
    if old.graph is new.graph and (change := _changed_number(old, new, fixed)):
        return change
    before, after = len(old.graph.nodes), len(new.graph.nodes)
    for index in range(min(before, after)):
        if change := _changed_node(old, new, index):
            counts = f" ({after} operators, and there were {before})" if after != before else ""
            return change._replace(text=change.text + counts)
    if before != after:
        longer, index = (new, before) if after > before else (old, after)
        name, line = longer.graph.nodes[index].call.name, longer.sites[index].line
        text = f"it has {after} operators, not {before}: they part at {name}, {line}"
        return Change("operators", text, line)

    if changed := set(old.graph.outputs) ^ set(new.graph.outputs):
        index = new.graph.makers[value := min(changed)]
        name, line = new.graph.nodes[index].call.name, new.sites[index].line
        verb = "is now" if value in new.graph.outputs else "is no longer"
        return Change("outputs", f"the result of {name} at {line} {verb} kept in a tensor", line)
    line = new.stack[0] if new.stack else call_sites.UNKNOWN
    if (old.graph.outputs, old.graph.donated) != (new.graph.outputs, new.graph.donated):
        return Change("outputs", "other inputs are overwritten in place than before", line)
    return Change("evicted", "an equal graph was compiled before, and has left the cache", line)


class Recompiles:
    def __init__(self) -> None:
        self._history: deque[_Seen] = deque(maxlen=32)
        self.warning = DeferredWarning()

    def note(
        self,
        graph: RecordedGraph,
        sites: Sequence[call_sites.Site],
        constants: Sequence[np.generic],
        fixed: Sequence[int],
    ) -> Change | None:
        """None if no recent graph is similar. `fixed` lists the last program's constant scalars."""
        operators = Counter((n.call.name, s.line) for n, s in zip(graph.nodes, sites, strict=True))
        new = _Seen(graph, sites, constants, call_sites.stack(), operators)
        nearest = max(reversed(self._history), key=lambda old: _likeness(old, new), default=None)
        # A loop of a varying length changes how often each line runs, but not which lines do.
        is_similar = nearest and (
            _likeness(nearest, new)[0] >= 0.5 or nearest.operators.keys() == operators.keys()
        )
        change = _difference(nearest, new, fixed) if nearest and is_similar else None
        if change:
            streak = max((old.streak for old in self._history if old.stack == new.stack), default=0)
            new = new._replace(streak=streak + 1)
            if new.streak >= _TOLERATED:
                self.warning.set(
                    f"The xla device has recompiled the step that ends here {_TOLERATED} times. "
                    f"The last time, {change.text}. `python -m torch_xlaplugin explain SCRIPT` "
                    "shows the cost and the fix."
                )
        self._history.append(new)
        return change
