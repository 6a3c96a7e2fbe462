"""The memory that the interpreter keeps for large tensors."""

import os
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, running

pytestmark = pytest.mark.cpu

_MB = 1 << 20


@pytest.fixture(autouse=True)
def _interpreted():
    with running("interpret"):
        torch.xla.empty_cache()
        yield


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def filled(megabytes, value=1):
    return torch.full((megabytes * _MB // 4,), float(value), device=XLA)


def test_freed_neighbours_serve_a_larger_tensor():
    parts = [filled(40) for _ in range(4)]
    before = resident()
    del parts
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    _held = filled(160)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 60
    assert resident() - before < 20 * _MB


def test_tensors_of_many_sizes_keep_their_values():
    live = {}
    for step, (slot, size) in enumerate(torch.randint(1, 12, (200, 2)).tolist()):
        live[slot] = step, filled(size, step)
        if step % 50 == 0:
            torch.xla.empty_cache()
    assert all(x.min().item() == x.max().item() == step for step, x in live.values())


def test_growing_tensors_do_not_pile_up():
    before = resident()
    for megabytes in range(200, 400, 40):
        filled(megabytes)
    assert resident() - before < 440 * _MB


def test_empty_cache_gives_it_back():
    filled(200)
    before = resident()
    torch.xla.empty_cache()
    assert before - resident() > 150 * _MB


def test_it_goes_back_while_smaller_work_goes_on():
    filled(200)
    before, deadline = resident(), time.monotonic() + 20
    while before - resident() < 150 * _MB:
        assert time.monotonic() < deadline
        filled(1)
        time.sleep(0.05)


def test_the_cpus_own_tensors_come_from_malloc():
    """Each block of the pool starts on a page."""
    filled(1)
    tensors = [torch.empty(_MB + 16 * more) for more in range(8)]
    assert any(x.data_ptr() % resource.getpagesize() for x in tensors)


def test_onednn_frees_blocks_of_both_kinds():
    x, weight = torch.randn(4, 16, 64, 64), torch.randn(32, 16, 3, 3)
    assert_close(F.conv2d(x.to(XLA), weight.to(XLA)), F.conv2d(x, weight), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_free_a_tensor():
    held = [filled(8, 3)]
    if not (child := os.fork()):
        held.clear()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert held[0].mean().item() == 3
