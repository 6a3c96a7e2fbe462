"""Results that a loop collects with `torch.cat` cost no compile for each new length."""

import pytest
import torch
from support import XLA, assert_close, samples, too_much

from torch_xlaplugin import sync
from torch_xlaplugin._executor.tiering import joins
from torch_xlaplugin.debug import metrics


def padded(a, b):
    joined = a.new_full((len(a) + len(b), max(a.shape[1], b.shape[1]), 2), -100)
    joined[: len(a), : a.shape[1]] = a
    joined[len(a) :, : b.shape[1]] = b
    return joined


JOINS = {
    "rows": lambda a, b: torch.cat([a, b[:, :3]]),
    "last": lambda a, b: torch.cat([a, b[:2, 1:4].transpose(0, 2)], -1),
    "expanded": lambda a, b: torch.cat([a, b[1, 2].expand(2, 1, 2)], 1),
    "empty": lambda a, b: torch.cat([a, b.flatten()[:0]], 1),
    "scalars": lambda a, b: torch.cat([a[0, 0, 1:], b[3, 4, 1][None]]),
    "padded": padded,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_joins_match_eager_and_compile_nothing(join, dtype):
    a = torch.randint(100, (2, 3, 2)).to(dtype)
    b = torch.randint(100, (2, 5, 4)).to(dtype).permute(2, 1, 0)
    assert_close(join(a.to(XLA), b.to(XLA)), join(a, b), rtol=0, atol=0)
    assert (metrics.counter_value("JoinedOnHost"), samples("CompileTime")) == (1, 0)


def test_a_growing_result_of_computed_batches_costs_one_compile():
    collected = torch.zeros(0, 7).to(XLA)
    for index in range(40):
        batch = torch.full((2, 7), float(index)).to(XLA).neg()
        sync()
        collected = torch.cat([collected, batch])
        sync()
    assert samples("CompileTime") == 1
    assert collected.mul_(-1)[:, 0].tolist() == [index // 2 for index in range(80)]


def test_a_steady_loop_is_compiled():
    x = torch.arange(11.0).to(XLA)
    for _ in range(20):
        assert torch.cat([x, x]).tolist() == [*range(11)] * 2
    assert (metrics.counter_value("JoinedOnHost"), samples("CompileTime")) == (8, 1)


def test_what_converts_or_is_large_is_left_to_xla(monkeypatch):
    x = torch.arange(13.0)
    assert_close(torch.cat([x.to(XLA), x.long().to(XLA)]), torch.cat([x, x]))
    monkeypatch.setattr(joins, "MAX_BYTES", 64)
    assert_close(torch.cat([x.to(XLA), x.to(XLA)]), torch.cat([x, x]))
    assert metrics.counter_value("JoinedOnHost") is None


def test_a_spoiled_operand_spoils_the_result():
    spoiled = too_much(torch.ones(1).to(XLA))[None]
    with pytest.raises(torch.OutOfMemoryError):
        sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        torch.cat([spoiled, spoiled]).cpu()
