"""Counters and metrics. The extension keeps them, and `debug.metrics` presents them."""

import time
from typing import NamedTuple

from torch_xlaplugin._base.extension import _C

count, sample, counters = _C.count, _C.sample, _C.counters
clear_counters, clear_metrics = _C.clear_counters, _C.clear_metrics


class Metric(NamedTuple):
    calls: int
    total: float
    samples: tuple[tuple[float, float], ...]  # The latest, as (seconds since the epoch, value).


def metrics() -> dict[str, Metric]:
    epoch = time.time() - time.monotonic()
    return {
        name: Metric(
            calls, float(total), tuple((epoch + t / 1e9, float(x)) for t, x in sorted(ring))
        )
        for name, (calls, total, ring) in _C.metrics().items()
    }
