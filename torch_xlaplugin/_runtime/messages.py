"""Notices when the ranks disagree about their collectives, which XLA would meet with a hang.

Before a run, a rank publishes its latest collectives, and compares them with its neighbours' in
each group. Of two that disagree, at least the later one sees it, so nothing wrong is exchanged.
"""

import collections
import contextlib
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

Group = tuple[int, ...]
Counts = dict[Group, int]

# A rank is at most two runs ahead of one that it exchanges messages with.
_RUNS_PUBLISHED = 4
STUCK_SECONDS = 10.0


class Message(NamedTuple):
    group: Group
    text: str  # Equal on all the members, if they agree.

    @property
    def code(self) -> int:
        return zlib.crc32(self.text.encode())


class Log:
    """Of one rank."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store, self._rank = store, rank
        self._latest: dict[Group, collections.deque[list[int]]] = {}
        self._explained: set[int] = set()
        # How many it has begun in each group: up to its last run, the one before, and so on.
        self._counts: collections.deque[Counts] = collections.deque([{}] * 3, 3)
        self._on_host: Counts = {}
        self._wait: tuple[float, str, Counts] | None = None
        self._published: Any = None
        self._suspected: Any = None

    def _read(self, key: str, store: dist.Store | None = None) -> Any:
        store = store or self._store
        return json.loads(store.get(key)) if store.check([key]) else None

    def begin(self, messages: Sequence[Message]) -> str | None:
        """Comes before their run. Gives the disagreement, if there is one."""
        counts, codes = dict(self._counts[0]), collections.defaultdict(list)
        for message in messages:
            codes[message.group].append(code := message.code)
            if code not in self._explained:
                self._explained.add(code)
                self._store.set(f"message/{code}", message.text)
        self._counts.appendleft(counts)
        for group, new in codes.items():
            counts[group] = counts.get(group, 0) + len(new)
            runs = self._latest.setdefault(group, collections.deque(maxlen=_RUNS_PUBLISHED))
            runs.append(new)
            ours = [code for run in runs for code in run]
            self._store.set(f"messages/{group}/{self._rank}", json.dumps([counts[group], ours]))
            place = group.index(self._rank)
            for other in {group[place - 1], group[(place + 1) % len(group)]}:
                end, theirs = self._read(f"messages/{group}/{other}") or (0, [])
                known = dict(enumerate(theirs, end - len(theirs) + 1))
                for number, code in enumerate(ours, counts[group] - len(ours) + 1):
                    if known.get(number, code) != code:
                        texts = [
                            self._store.get(f"message/{c}").decode() for c in (code, known[number])
                        ]
                        return (
                            f"message {number} between the ranks {list(group)} is {texts[0]} "
                            f"on rank {self._rank}, but {texts[1]} on rank {other}."
                        )
        return None

    @contextlib.contextmanager
    def _waiting(self, where: str, needs: Counts) -> Iterator[None]:
        self._wait = time.monotonic(), where, needs
        try:
            yield
        finally:
            self._wait = None

    def waiting_for_runs(self, leaving: int) -> contextlib.AbstractContextManager[None]:
        """For all but the last so many."""
        return self._waiting("collective", self._counts[leaving])

    def waiting_on_host(self, group: Group) -> contextlib.AbstractContextManager[None]:
        self._on_host = self._on_host | {group: self._on_host.get(group, 0) + 1}
        return self._waiting("barrier", self._on_host)

    def deadlock(self, store: dist.Store) -> str | None:
        """For the watching thread: whether this rank waits, through others, for itself."""
        state, wait = None, self._wait
        if wait and time.monotonic() - wait[0] > STUCK_SECONDS:
            has = {"collective": self._counts[0], "barrier": self._on_host, "needs": wait[2]}
            state = {
                "since": wait[0],
                "in": wait[1],
                **{k: list(v.items()) for k, v in has.items()},
            }
        if state != self._published:
            store.set(f"stuck/{self._rank}", json.dumps(state))
            self._published = state
        if not state:
            return None
        # What the others have published may be a moment old, so it has to be seen twice.
        found, earlier = self._cycle(store), self._suspected
        if not (found and earlier and earlier[1] == found):
            self._suspected = found and (time.monotonic(), found)
            return None
        if time.monotonic() - earlier[0] < STUCK_SECONDS / 4:
            return None
        return "the ranks wait for each other: " + "; ".join(text for text, _ in found) + "."

    def _cycle(self, store: dist.Store) -> list[tuple[str, float]] | None:
        states: dict[int, Any] = {}

        def state_of(rank: int) -> Any:
            if rank not in states:
                states[rank] = self._read(f"stuck/{rank}", store)
            return states[rank]

        paths: dict[int, list[tuple[str, float]]] = {}
        pending = [self._rank]
        while pending:
            state = state_of(rank := pending.pop())
            for group, count in state["needs"]:
                for other in filter(state_of, group):
                    has = {tuple(g): n for g, n in states[other][state["in"]]}.get(tuple(group), 0)
                    if has < count and other not in paths:
                        text = (
                            f"rank {rank} for rank {other} in a {state['in']} of the ranks {group}"
                        )
                        paths[other] = [*paths.get(rank, []), (text, state["since"])]
                        if other == self._rank:
                            return paths[other]
                        pending.append(other)
        return None
