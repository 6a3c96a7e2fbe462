"""The memory that malloc keeps from one CPU run to the next."""

import json
import os
from unittest import mock

import pytest
from support import run_python

from torch_xlaplugin._runtime import host_memory

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) > 8, reason="malloc is left alone here."),
]

PAGES = 4 * 4096**2 // 4096  # Of the temporary below.
PROGRAM = """
    import json, resource, time, torch, torch_xlaplugin
    from torch_xlaplugin._executor import flight

    def resident():
        return int(open("/proc/self/statm").read().split()[1])

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert ((x @ x.T) @ x).sum(1)[0].item() == 8 * 8 * 4096
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def freed_by(action):
        fewest, before = min(faults() for _ in range(8)), resident()
        action()
        return fewest, before - resident()

    x = torch.ones(4096, 8).to("xla")
    idle = lambda: time.sleep(flight.IDLE_SECONDS + 1)
    print(json.dumps([freed_by(torch.xla.empty_cache), freed_by(idle)]))
"""


def test_a_run_reuses_the_pages_of_the_last_until_the_cache_is_emptied_or_the_process_idles():
    for faults, freed in json.loads(run_python(PROGRAM).stdout):
        assert faults < PAGES // 16
        assert freed > PAGES * 3 // 4


@pytest.mark.parametrize(
    ("name", "value"), [("MALLOC_ARENA_MAX", "4"), ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")]
)
def test_a_user_who_has_tuned_malloc_keeps_those_settings(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(host_memory, "_libc", libc := mock.Mock())
    heap = host_memory.Heap()
    heap.share()
    heap.retain(True)
    assert libc.mock_calls == []
