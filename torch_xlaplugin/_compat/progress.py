"""Throughput for progress reports."""

import time


class RateTracker:
    """Measures throughput in samples per second."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._memory = 0.4 if smooth_factor is None else smooth_factor
        self._begun = self._asked = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        """Counts `count` more samples."""
        self._total += count

    def rate(self) -> float:
        """The rate since the last call, smoothed with that call's result by `smooth_factor`."""
        now = time.perf_counter()
        if now > self._asked:
            recent = (self._total - self._total_when_asked) / (now - self._asked)
            earlier = recent if self._rate is None else self._rate
            self._rate = recent + self._memory * (earlier - recent)
            self._asked, self._total_when_asked = now, self._total
        return self._rate or 0.0

    def global_rate(self) -> float:
        """The rate since this tracker was made."""
        elapsed = time.perf_counter() - self._begun
        return self._total / elapsed if elapsed > 0 else 0.0
