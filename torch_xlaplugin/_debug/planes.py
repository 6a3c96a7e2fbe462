"""Reads and edits the XPlanes of a profile, and writes them for XProf and Perfetto."""

import gzip
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

HOST = "/host:CPU"
NAMES = ("xplane.pb", "trace.json.gz")

# Instant events that XProf uses to link threads. In Perfetto they would bury the operations.
_BOOKKEEPING = ("ThreadpoolListener::", "end: ")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def start_ps(line: Any, event: Any) -> int:
    return line.timestamp_ns * 1000 + event.offset_ps


class Plane:
    def __init__(self, message: Any) -> None:
        self.message = message
        self.metadata = {entry.key: entry.value for entry in message.event_metadata}
        self._stat_names = {entry.key: entry.value.name for entry in message.stat_metadata}
        self._stat_ids = {name: key for key, name in self._stat_names.items()}
        self._added: dict[tuple[str, str], int] = {}
        self._last_id = max([0, *self.metadata, *self._stat_names])

    def stats(self, event: Any) -> dict[str, Any]:
        """The event's stats by name, with those that it inherits from its metadata."""
        found, names = {}, self._stat_names
        for stat in *self.metadata[event.metadata_id].stats, *event.stats:
            field, value = stat.ListFields()[-1]
            is_name = field.name == "ref_value"
            found[names.get(stat.metadata_id, "")] = names.get(value) if is_name else value
        return found

    def _add_entry(self, entries: Any, name: str) -> Any:
        self._last_id += 1
        value = entries.add(key=self._last_id).value
        value.id, value.name = self._last_id, _encodable(name)
        return value

    def event_id(self, name: str, display_name: str = "") -> int:
        if (name, display_name) not in self._added:
            value = self._add_entry(self.message.event_metadata, name)
            value.display_name = _encodable(display_name)
            self.metadata[value.id], self._added[name, display_name] = value, value.id
        return self._added[name, display_name]

    def add_stats(self, event: Any, stats: Mapping[str, Any]) -> None:
        for name, value in stats.items():
            if name not in self._stat_ids:
                self._stat_ids[name] = self._add_entry(self.message.stat_metadata, name).id
                self._stat_names[self._stat_ids[name]] = name
            stat = event.stats.add(metadata_id=self._stat_ids[name])
            if isinstance(value, int) and abs(value) < 2**63:
                stat.int64_value = int(value)
            else:
                stat.str_value = _encodable(str(value))

    def replace_stat(self, event: Any, name: str, value: Any) -> None:
        for stat in [stat for stat in event.stats if stat.metadata_id == self._stat_ids[name]]:
            event.stats.remove(stat)
        self.add_stats(event, {name: value})

    def add_line(self, name: str) -> Any:
        taken = {line.id for line in self.message.lines}
        number = next(n for n in range(1, len(taken) + 2) if n not in taken)
        return self.message.lines.add(id=number, name=name)

    def add_event(
        self, line: Any, name: str, start_ns: int, end_ns: int, stats: Mapping[str, Any]
    ) -> None:
        event = line.events.add(metadata_id=self.event_id(name))
        event.offset_ps = (start_ns - line.timestamp_ns) * 1000
        event.duration_ps = (end_ns - start_ns) * 1000
        self.add_stats(event, stats)


def _is_shown(name: str, value: Any) -> bool:
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return is_finite and not name.startswith("_") and not isinstance(value, bytes)


def _trace_events(plane: Plane, process: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": plane.message.name}}
    for thread, line in enumerate(plane.message.lines, 1):
        track = {"pid": process, "tid": thread}
        yield track | {"ph": "M", "name": "thread_name", "args": {"name": line.name}}
        for event in line.events:
            metadata = plane.metadata[event.metadata_id]
            if not metadata.name.startswith(_BOOKKEEPING):
                yield track | {
                    "ph": "X",
                    "name": metadata.display_name or metadata.name,
                    "ts": start_ps(line, event) / 1e6,
                    "dur": event.duration_ps / 1e6,
                    "args": {k: v for k, v in plane.stats(event).items() if _is_shown(k, v)},
                }


def files(space: Any) -> dict[str, bytes]:
    """The contents of the profile's files, by the suffixes in `NAMES`."""
    planes = [Plane(plane) for plane in space.planes if plane.lines]
    found = [event for pid, plane in enumerate(planes, 1) for event in _trace_events(plane, pid)]
    trace = json.dumps({"displayTimeUnit": "ns", "traceEvents": found})
    contents = space.SerializeToString(), gzip.compress(trace.encode(), compresslevel=3)
    return dict(zip(NAMES, contents, strict=True))
