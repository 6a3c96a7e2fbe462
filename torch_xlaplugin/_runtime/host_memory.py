"""Makes malloc reuse the memory of one CPU run for the next.

XLA:CPU allocates a run's temporaries as one block, on a thread of its pool. glibc maps a large
block afresh each time, and the page faults can take a fifth of a step. Only its main arena can hold
such a block, and only while it is told neither to map blocks nor to trim.
"""

import ctypes
import os

from torch_xlaplugin._base import settings

# On more cores, threads would wait too often for the lock of a single arena.
_MAX_CORES = 8
# A heap with holes may hold a block twice, so a larger run keeps glibc's usual settings.
MAX_RETAINED_BYTES = 1 << 30

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # From malloc.h.
_RETAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# The maxima of glibc's adaptive thresholds, which stop adapting once mallopt has set any of these.
_USUAL = {_MMAP_MAX: 1 << 16, _TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Gives the free pages of the heap back to the system."""
    _libc.malloc_trim(0)


class Heap:
    def __init__(self) -> None:
        self._is_shared = self._retains = False

    def share(self) -> None:
        """Gives new threads the main arena, unless the user has tuned malloc."""
        is_tuned = "malloc" in settings.text("GLIBC_TUNABLES") or any(
            name.startswith("MALLOC_") for name in os.environ
        )
        if not is_tuned and len(os.sched_getaffinity(0)) <= _MAX_CORES:
            self._is_shared = bool(_libc.mallopt(_ARENA_MAX, 1))
            os.register_at_fork(after_in_child=lambda: self.retain(False))

    def retain(self, retains: bool) -> None:
        if self._is_shared and retains != self._retains:
            self._retains = retains
            for parameter, value in (_RETAINING if retains else _USUAL).items():
                _libc.mallopt(parameter, value)

    def release(self) -> None:
        if self._retains:
            self.retain(False)
            trim()


heap = Heap()
