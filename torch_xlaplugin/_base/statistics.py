"""Counters and metrics. `debug.metrics` presents them."""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from torch_xlaplugin._base.extension import _C

_MAX_SAMPLES = 1024


@dataclass
class Metric:
    count: int = 0
    total: float = 0.0
    # The latest (time in seconds since the epoch, value) pairs.
    samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))


_lock = threading.RLock()
_counters: Counter[str] = Counter()
_metrics: dict[str, Metric] = {}


def count(name: str) -> None:
    with _lock:
        _counters[name] += 1


def sample(name: str, value: float) -> None:
    with _lock:
        metric = _metrics.get(name) or _metrics.setdefault(name, Metric())
        metric.count += 1
        metric.total += value
        metric.samples.append((time.time(), float(value)))


def counters() -> dict[str, int]:
    with _lock:
        return dict(sorted({**_counters, **_C.counters()}.items()))


def metrics() -> dict[str, Metric]:
    """A snapshot."""
    with _lock:
        found = {name: Metric(m.count, m.total, m.samples.copy()) for name, m in _metrics.items()}
    calls, total, samples = _C.tracing_time()
    if calls:
        epoch = time.time() - time.monotonic()
        latest = deque((epoch + end / 1e9, float(spent)) for end, spent in sorted(samples))
        found["LazyTracing"] = Metric(calls, float(total), latest)
    return dict(sorted(found.items()))


def clear_counters() -> None:
    with _lock:
        _counters.clear()
    _C.clear_counters()


def clear_metrics() -> None:
    with _lock:
        _metrics.clear()
    _C.clear_tracing_time()
