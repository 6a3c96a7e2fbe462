"""Threads, forked workers and pinned memory."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import XLA, every_mode
from torch.utils.data import DataLoader

import torch_xlaplugin as xla

pytestmark = every_mode


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_threads_record_cut_and_read_at_once(pool):
    shared = torch.ones(4, device=XLA) + 1

    def work(start):
        x = torch.full((4,), float(start)).to(XLA)
        for step in range(1, 13):
            x.add_(shared)
            if step % 2:
                xla.sync()
            else:
                assert x.tolist() == [start + 2 * step] * 4
        return x

    assert [x.tolist() for x in pool.map(work, range(4))] == [[24 + i] * 4 for i in range(4)]


def test_a_reader_never_sees_a_donated_buffer(pool):
    x = torch.zeros(4, device=XLA)
    xla.sync()

    def write():
        for _ in range(300):
            x.add_(1)
            xla.sync()

    writer = pool.submit(write)
    seen = []
    while not writer.done():
        seen.append(x.tolist())
    writer.result()
    assert seen == sorted(seen) and all(len(set(values)) == 1 for values in seen)
    assert x.tolist() == [300] * 4


def test_backward_can_run_on_another_thread(pool):
    x = torch.ones(2, device=XLA, requires_grad=True)
    pool.submit((x * 3).backward, torch.ones(2).to(XLA)).result()
    assert x.grad.tolist() == [3, 3]


def test_pinned_memory():
    pinned = torch.arange(4.0).pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and not torch.ones(1).is_pinned()
    assert torch.empty(2, pin_memory=True).is_pinned()
    back = (pinned.to(XLA, non_blocking=True) + 1).to("cpu", non_blocking=True)
    assert back.tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_feed_pinned_batches_while_steps_run():
    total = torch.zeros(2, device=XLA) + 1
    data = torch.ones(8, 2)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
    for batch in DataLoader(data, 2, pin_memory=True, worker_init_fn=torch.manual_seed, **options):
        assert batch.is_pinned()
        total += batch.to(XLA, non_blocking=True).sum(0)
        xla.sync()
    assert total.tolist() == [9, 9]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_that_uses_the_device_gets_an_error():
    def child():
        with pytest.raises(RuntimeError, match="forked after its parent"):
            (x + 1).tolist()

    x = torch.ones(2, device=XLA)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, x.tolist()) == (0, [1, 1])


def test_a_tensor_cannot_be_shared_with_another_process():
    with pytest.raises(RuntimeError, match="only available on CPU"):
        ForkingPickler.dumps(torch.ones(1, device=XLA))
