"""How many threads a program on the CPU may use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_xlaplugin._base import settings

_CGROUP = Path("/sys/fs/cgroup")
# The files that hold a quota and its period, in versions 2 and 1 of control groups.
_QUOTAS = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def _container_limits() -> Iterator[int]:
    for names in _QUOTAS:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if quota.isdecimal():  # No limit is "max", or -1.
                yield math.ceil(int(quota) / int(period))


@functools.cache
def count() -> int:
    """XLA sizes its thread pool once, so the count is fixed at the first use of the device."""
    given = settings.number("PJRT_NPROC", least=1)
    cores = len(os.sched_getaffinity(0))
    return given or min(torch.get_num_threads(), cores, *_container_limits())
