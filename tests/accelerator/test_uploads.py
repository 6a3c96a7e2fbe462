"""Large uploads go from pinned memory, and their sources may still be changed at once."""

import pytest
import torch
from support import XLA, assert_close

import torch_xlaplugin as xla
from torch_xlaplugin._runtime import client
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.distributed.parallel_loader import MpDeviceLoader

SIZE = 3 << 18  # Three megabytes.


def counts():
    return [metrics.counter_value(name) or 0 for name in ("UploadWithoutCopy", "PinnedUpload")]


def pinned_uploads(count):
    return count if client.platform().locks_pages else 0


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("pin", [False, True])
def test_the_source_can_be_refilled_at_once(pin, non_blocking):
    source, sent = torch.empty(SIZE).pin_memory() if pin else torch.empty(SIZE), []
    for value in range(4):
        sent.append(source.fill_(value).to(XLA, non_blocking=non_blocking))
    source.fill_(-1)
    assert_close(sent, [torch.full((SIZE,), float(value)) for value in range(4)])
    assert counts() == [4 * (pin and non_blocking), pinned_uploads(4)]
    assert source.is_pinned() == pin


def test_memory_that_numpy_can_reach_is_copied():
    source = torch.ones(SIZE).pin_memory()
    array = source.numpy()
    sent = source.to(XLA, non_blocking=True)
    array[:] = 2
    assert (sent.max().item(), source.min().item(), counts()[0]) == (1, 2, 0)


def test_a_change_on_the_device_does_not_reach_the_source():
    source = torch.ones(SIZE).pin_memory()
    sent = source.to(XLA, non_blocking=True).add_(1)
    assert (sent.min().item(), source.max().item()) == (2, 1)


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x.view(3, -1).T, lambda x: x.double()])
def test_other_sources_arrive_whole(view):
    source = view(torch.arange(SIZE, dtype=torch.float32).pin_memory())
    assert_close(source.to(XLA, torch.float32, non_blocking=True), source.float())


@pytest.fixture
def locked(monkeypatch):
    """The addresses that have been locked, and not unlocked since."""
    platform, addresses = client.platform(), []
    if not platform.locks_pages:
        pytest.skip("This platform stages its own transfers.")
    lock, unlock = platform.lock_pages, platform.unlock_pages

    def locking(device, address, size):
        addresses.append(address)
        lock(device, address, size)

    def unlocking(device, address):
        addresses[:] = [each for each in addresses if each != address]
        unlock(device, address)

    monkeypatch.setattr(platform, "lock_pages", locking)
    monkeypatch.setattr(platform, "unlock_pages", unlocking)
    return addresses


def test_batches_of_about_one_size_reuse_a_few_locked_blocks(locked):
    for step in range(24):
        torch.ones(SIZE - step).to(XLA)
        xla.sync(wait=True)
    assert len(locked) <= 4 and counts()[1] == 24


def test_no_more_than_a_gigabyte_of_free_blocks_stays_locked(locked):
    blocks = [torch.empty(260 << 20, dtype=torch.uint8).pin_memory() for _ in range(4)]
    while blocks:
        blocks.pop().to(XLA, non_blocking=True)[0].item()
    assert len(locked) == 4
    torch.empty(100 << 20, dtype=torch.uint8).pin_memory()
    assert locked == []


def test_a_loader_sends_pinned_batches_with_no_copy():
    data = torch.arange(4.0)[:, None].expand(4, SIZE)
    batches = (row.pin_memory() for row in data.contiguous())
    assert [batch.mean().item() for batch in MpDeviceLoader(batches, XLA)] == [0, 1, 2, 3]
    assert counts() == [4, pinned_uploads(4)]
