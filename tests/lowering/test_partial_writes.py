"""Writes to a small part of a large input, as to a decoder's cache."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, unbounded

import torch_xlaplugin as xla
from torch_xlaplugin._executor.executor import executor

# Each takes a (2, 64, 48) cache, two places, and (2, 2, 48) rows.
WRITES = {
    "index_copy": lambda cache, at, rows: cache.index_copy_(1, at, rows),
    "index_put": lambda cache, at, rows: cache.__setitem__((slice(None), at), rows),
    "two_indices": lambda cache, at, rows: cache.index_put_((at % 2, at - 64), rows[0]),
    "broadcast": lambda cache, at, rows: cache.__setitem__((slice(None), at), rows[0]),
    "accumulate": lambda cache, at, rows: cache.index_put_((at % 2, at), rows[0], True),
    "slice": lambda cache, at, rows: cache[:, 5:7].copy_(rows),
    "strided": lambda cache, at, rows: cache[:, 5:12:6, 1::5].copy_(rows[..., :10]),
    "two_writes": lambda cache, at, rows: cache.index_copy_(1, at, rows)[:, 9:11].copy_(rows),
}


def operands(dtype=torch.float32, transposed=False):
    cache = torch.randint(-99, 99, (64, 2, 48) if transposed else (2, 64, 48)).to(dtype)
    rows = torch.randint(-99, 99, (2, 2, 48)).to(dtype)
    return cache.transpose(0, 1) if transposed else cache, torch.tensor([40, 3]), rows


def on_device(tensors):
    moved = [x.to(XLA) for x in tensors]
    xla.sync(wait=True)
    return moved


def look_up(index):
    return F.embedding(unbounded([index]), torch.ones(3, 3).to(XLA))


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(
    ("dtype", "transposed"), [(torch.float32, True), (torch.bfloat16, False), (torch.int64, False)]
)
def test_values_and_the_copy_taken_before(name, dtype, transposed):
    expected = operands(dtype, transposed)
    actual = on_device(expected)
    before, original = actual[0].clone(), expected[0].clone()
    look_up(0)
    for tensors in expected, actual:
        WRITES[name](*tensors)
    assert_close([actual[0], before], [expected[0], original], rtol=0, atol=0)


@pytest.mark.parametrize("name", WRITES)
def test_an_earlier_failure_leaves_the_cache_alone(name):
    original = operands()
    cache, at, rows = on_device(original)
    look_up(7)
    WRITES[name](cache, at, rows)
    with pytest.raises(IndexError, match="embedding"):
        xla.sync(wait=True)
    assert_close(cache, original[0], rtol=0, atol=0)


def test_what_reads_a_stopped_write_raises():
    cache, at, rows = on_device(operands())
    look_up(7)
    total = cache.index_copy_(1, at, rows).sum()
    for _ in range(2):
        with pytest.raises(IndexError, match="embedding"):
            total.item()


def test_a_later_failure_leaves_it_written():
    expected = operands()
    cache, at, rows = on_device(expected)
    cache.index_copy_(1, at, rows)
    look_up(7)
    with pytest.raises(IndexError, match="embedding"):
        xla.sync(wait=True)
    assert_close(cache, expected[0].index_copy(1, *expected[1:]), rtol=0, atol=0)


def test_a_place_past_the_end_leaves_the_cache_alone():
    original = operands()
    cache, _, rows = on_device(original)
    cache.index_copy_(1, unbounded([64, 3]), rows)
    with pytest.raises(IndexError, match="index_copy"):
        xla.sync(wait=True)
    assert_close(cache, original[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["index_copy", "index_put", "slice"])
def test_the_cache_is_not_copied(name):
    cache, at, rows = on_device(operands())
    look_up(0)
    WRITES[name](cache, at.double().long(), rows)
    _scores = rows @ cache.mT
    xla.sync(wait=True)
    executable = next(reversed(executor.programs.entries.values())).compiled.result()
    assert executable.memory_analysis().temp_size_in_bytes < cache.nbytes // 2
