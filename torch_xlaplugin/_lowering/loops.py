"""Finds the runs of nodes that repeat, such as a recurrent layer's, and emits each as one loop.

A *turn* is one repetition. A *column* is what stands in one place of every turn: the values that
one operand refers to, or those of one result. The last turn serves as the loop's body.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._lowering import packing
from torch_xlaplugin._lowering.call import Call, Scalars
from torch_xlaplugin._lowering.nodes import Node

# Shorter runs compile soon enough as they are, and XLA overlaps their turns.
MIN_TURNS = 12
_MIN_NODES = 96
_MAX_PERIOD = 512
_MAX_MULTIPLE = 4
_MAX_LAG = 3
# A loop copies what differs between its turns into tables, and out of them. For a deep model's
# weights that would double the memory, so a turn may have only this much of them.
_MAX_COPIED_BYTES = 1 << 18
_MIN_TURNS_FOR_LARGE_RESULTS = 48
# The first and last turns often differ in where their operands come from.
_TRIMS = sorted(itertools.product(range(3), repeat=2), key=sum)

Column = tuple[int, ...]


class Row(NamedTuple):
    """A value that one turn of a loop has made."""

    table: Array
    turn: int
    alone: Array | None = None


class Loop(NamedTuple):
    turns: list[Sequence[Node]]
    body: list[Node]  # Its input i is the column `sources[i]`.
    sources: list[Column]
    lags: dict[Column, int]  # Of the sources that an earlier turn makes: how much earlier.
    tabled: list[Column]  # Results that are needed afterwards, of all turns.
    thin: list[Column]  # Those of them of which most values are not.
    final: list[int]  # Others, of the last turn.


def without_repeated_reads(
    nodes: Sequence[Node], scalars: Scalars
) -> tuple[list[Node], dict[int, int]]:
    """Drops the views that each turn takes anew, and says which value replaces which."""
    reads = collections.defaultdict(list)
    for node in nodes:
        offsets = scalars[node.scalars]
        if not isinstance(node.call, Call) and all(isinstance(n, np.generic) for n in offsets):
            reads[id(node.call), *node.operands, *offsets].append(node.results[0])
    same = {v: found[0] for found in reads.values() if len(found) >= MIN_TURNS for v in found[1:]}
    kept = (node for node in nodes if not node.results or node.results[0] not in same)
    return [node._replace(operands=[same.get(v, v) for v in node.operands]) for node in kept], same


def _runs(labels: np.ndarray) -> list[tuple[int, int, int]]:
    """The start, period and end of each stretch of equal turns."""
    runs: list[tuple[int, int, int]] = []
    for period in range(1, min(len(labels) // MIN_TURNS, _MAX_PERIOD) + 1):
        edges = np.flatnonzero(np.diff(labels[period:] == labels[:-period], 1, 0, False, False))
        starts, ends = edges[::2], edges[1::2] + period
        is_long = ends - starts >= max(MIN_TURNS * period, _MIN_NODES)
        runs += zip(starts[is_long].tolist(), itertools.repeat(period), ends[is_long].tolist())
    # A stretch repeats with every multiple of its period, and each would be tried in vain.
    tries: collections.Counter[tuple[int, int]] = collections.Counter()
    kept = []
    for start, period, end in sorted(runs):
        tries[start, end] += 1
        kept += [(start, period, end)] * (tries[start, end] <= _MAX_MULTIPLE)
    return kept


def _as_loop(turns: list[Sequence[Node]], is_wanted: Callable[[int], bool]) -> Loop | None:
    results = list(zip(*([v for n in turn for v in n.results] for turn in turns), strict=True))
    places = {value: (column, t) for column in results for t, value in enumerate(column)}
    sources: dict[Column, int] = {}
    lags: dict[Column, int] = {}
    body = []
    for alike in zip(*turns, strict=True):
        operands = []
        for column in zip(*(node.operands for node in alike), strict=True):
            made, turn = places.get(column[-1], ((), -1))
            if column == made:
                operands.append(column[-1])
                continue
            # Its first values come from before the loop. If none is made inside, all of them do.
            lag = len(turns) - 1 - turn
            if column[lag:] != made[:-lag] or not places.keys().isdisjoint(column[:lag]):
                return None
            if made and lag > _MAX_LAG:
                return None
            if made:
                lags[column] = lag
            operands.append(~sources.setdefault(column, len(sources)))
        body.append(alike[-1]._replace(operands=operands))
    tabled = [column for column in results if any(map(is_wanted, column[:-1]))]
    thin = [column for column in tabled if 2 * sum(map(is_wanted, column)) < len(column)]
    final = [column[-1] for column in results if is_wanted(column[-1]) and column not in tabled]
    # Turns that hand nothing on, like an optimizer's, would only be stacked and taken apart again.
    return Loop(turns, body, list(sources), lags, tabled, thin, final) if lags else None


def _copied_bytes(loop: Loop, tables: Mapping[int, int]) -> tuple[int, int]:
    """What a turn copies only because of the loop, and all that it adds to tables."""
    specs: dict[int, ShapeDtypeStruct] = {}
    for node in loop.body:
        specs |= zip(
            [*node.operands, *node.results], [*node.call.operands, *node.call.results], strict=True
        )
    loose = [
        ~index
        for index, column in enumerate(loop.sources)
        if column not in loop.lags and len({tables.get(v, v) for v in column}) > 1
    ]
    groups = [*loose, *(c[-1] for c in loop.thin)], [c[-1] for c in loop.tabled]
    taken, given = (sum(specs[v].size * specs[v].dtype.itemsize for v in g) for g in groups)
    return taken, given


def find(
    nodes: Sequence[Node], outputs: Sequence[int], is_fixed: Callable[[Node], bool]
) -> Iterator[Node | Loop]:
    """`nodes`, with loops in place of some. A node that `is_fixed` stays out of them."""
    runs = []
    if len(nodes) >= _MIN_NODES:
        runs = _runs(np.array([~i if is_fixed(n) else id(n.call) for i, n in enumerate(nodes)]))
    last_uses = {value: i for i, node in enumerate(nodes) for value in node.operands}
    last_uses |= dict.fromkeys(outputs, len(nodes))
    tables: dict[int, int] = {}

    def trimmed(start: int, period: int, count: int) -> Iterator[tuple[int, int, Loop]]:
        for head, tail in (trim for trim in _TRIMS if count - sum(trim) >= MIN_TURNS):
            first, end = start + head * period, start + (count - tail) * period
            turns = [nodes[i : i + period] for i in range(first, end, period)]
            if loop := _as_loop(turns, lambda value: last_uses.get(value, 0) >= end):  # noqa: B023
                taken, given = _copied_bytes(loop, tables)
                is_long = len(turns) >= _MIN_TURNS_FOR_LARGE_RESULTS
                if taken <= _MAX_COPIED_BYTES and (is_long or given <= _MAX_COPIED_BYTES):
                    yield taken, first, loop
                    if not taken:
                        return

    done = 0
    for start, period, end in runs:
        start = max(start, done)
        if choices := list(trimmed(start, period, (end - start) // period)):
            _, first, loop = min(choices, key=lambda choice: choice[0])
            yield from nodes[done:first]
            yield loop
            done = first + period * len(loop.turns)
            tables |= {value: column[0] for column in loop.tabled for value in column}
    yield from nodes[done:]


def array_of(value: Array | Row) -> Array:
    if not isinstance(value, Row):
        return value
    return (
        lax.index_in_dim(value.table, value.turn, 0, False) if value.alone is None else value.alone
    )


def _as_table(column: Sequence[Array | Row]) -> tuple[Array, np.ndarray]:
    """An array with all of these among its rows, and which those are."""
    parts: list[Array] = []
    starts: dict[int, int] = {}
    rows, size = [], 0
    for value in column:
        source, turn = value[:2] if isinstance(value, Row) else (value, 0)
        if id(source) not in starts:
            parts.append(source if isinstance(value, Row) else lax.expand_dims(source, [0]))
            starts[id(source)], size = size, size + len(parts[-1])
        rows.append(starts[id(source)] + turn)
    return lax.concatenate(parts, 0), np.array(rows, np.int32)


def _differing_scalars(loop: Loop, scalars: Scalars) -> dict[int, Any]:
    """By their index in the body, the scalars that are not one constant in all turns."""
    indices = range(len(scalars))
    differing: dict[int, Any] = {}
    for column in zip(
        *([i for n in t for i in indices[n.scalars]] for t in loop.turns), strict=True
    ):
        numbers = [scalars[index] for index in column]
        if not all(isinstance(number, np.generic) for number in numbers):
            differing[column[-1]] = packing.join(*map(jnp.asarray, numbers))
        elif len({number.tobytes() for number in numbers}) > 1:
            differing[column[-1]] = np.array(numbers)
    return differing


# Gives the values of these numbers, and the failure flags, from inputs and scalars.
Body = Callable[[list[int], dict[int, Array], Scalars], tuple[list[Array], list[Array]]]


def emit(
    loop: Loop, values: Mapping[int, Array | Row], scalars: Scalars, body: Body, singly: set[int]
) -> tuple[dict[int, Array | Row], list[Array]]:
    """The values that are needed afterwards, and the failure flags of all turns.

    `singly` are the values that something other than a loop reads.
    """
    count = len(loop.turns)
    others = [column for column in loop.sources if column not in loop.lags]
    fixed = {c: array_of(values[c[0]]) for c in others if len(set(c)) == 1}
    tables = {c: _as_table([values[v] for v in c]) for c in others if c not in fixed}
    makers = {v: turn for turn in loop.turns for node in turn for v in node.results}
    last = [v for node in loop.body for v in node.results]

    def in_body(value: int) -> int:
        return last[[v for node in makers[value] for v in node.results].index(value)]

    handed_on = [in_body(column[-1]) for column in loop.lags]
    last_only = [value for value in loop.final if value not in handed_on]
    wanted = [*handed_on, *last_only, *(column[-1] for column in loop.tabled)]

    def turn(carried: Any, own: Any) -> Any:
        queues, (rows, numbers) = carried[0], own
        inputs = fixed | {column: queue[0] for column, queue in zip(loop.lags, queues, strict=True)}
        for (column, (table, _)), row in zip(tables.items(), rows, strict=True):
            inputs[column] = lax.dynamic_index_in_dim(
                table, row, 0, False, allow_negative_indices=False
            )
        present = [numbers.get(index, number) for index, number in enumerate(scalars)]
        arrays, failures = body(
            wanted, {~i: inputs[c] for i, c in enumerate(loop.sources)}, present
        )
        made = dict(zip(wanted, arrays, strict=True))
        queues = [[*queue[1:], made[v]] for queue, v in zip(queues, handed_on, strict=True)]
        kept = [made[column[-1]] for column in loop.tabled]
        return (queues, [made[value] for value in last_only]), (kept, failures)

    specs = {v: spec for n in loop.body for v, spec in zip(n.results, n.call.results, strict=True)}
    queues = [[array_of(values[v]) for v in column[:lag]] for column, lag in loop.lags.items()]
    blanks = [lax.full(specs[value].shape, 0, specs[value].dtype) for value in last_only]
    own = [rows for _, rows in tables.values()], _differing_scalars(loop, scalars)
    (queues, final), (kept, flags) = lax.scan(turn, (queues, blanks), own, count)
    made: dict[int, Array | Row] = dict(zip(last_only, final, strict=True))
    made |= {value: queue[-1] for value, queue in zip(handed_on, queues, strict=True)}
    for column, table in zip(loop.tabled, kept, strict=True):
        is_taken_apart = 2 * len(singly.intersection(column)) > count
        shapes = [table.shape[1:]] * count
        rows = packing.split(table, shapes=shapes) if is_taken_apart else [None] * count
        made |= {value: Row(table, t, rows[t]) for t, value in enumerate(column)}
    return made, [array_of(Row(table, t)) for t in range(count) for table in flags]
