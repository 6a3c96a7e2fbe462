"""What results of unknown shape cost, and the checks that stand in for reads."""

import pytest
import torch
from support import XLA, assert_close, assert_like_eager, samples, to

import torch_xlaplugin
from torch_xlaplugin.debug import metrics

X = torch.tensor([[3.0, 0, -1, 3], [0, 2, 2, -5], [3, 0, -1, 3]])
MASK = X > 0
COUNTS = torch.tensor([2, 0, 3, 2])


def assign(x, where, value):
    x[where] = value
    return x


ONE_READ = {
    "nonzero": lambda x, mask, counts: (x + 1).nonzero(),
    "mask": lambda x, mask, counts: x[x > 0],
    "masked_select": lambda x, mask, counts: x.masked_select(x[0] > 0),
    "unique": lambda x, mask, counts: x.unique(return_inverse=True, return_counts=True),
    "unique of rows": lambda x, mask, counts: x.unique(dim=0, return_inverse=True),
    "unique of columns": lambda x, mask, counts: x.unique(dim=-1, return_counts=True),
    "unique with NaN": lambda x, mask, counts: x.log().unique(),
    "unique_consecutive": lambda x, mask, counts: x.unique_consecutive(return_counts=True),
    "bincount": lambda x, mask, counts: counts.bincount(x[0]),
    "repeat_interleave": lambda x, mask, counts: x.repeat_interleave(counts, 1),
}

NO_READ = {
    "number": lambda x, mask, counts: assign(x, x > 0, 7),
    "other dtype": lambda x, mask, counts: assign(x, mask, torch.tensor(7)),
    "values": lambda x, mask, counts: assign(x, mask, torch.arange(6.0, device=x.device)),
    "row": lambda x, mask, counts: assign(x, mask[:, 0], x[1] * 2),
    "columns": lambda x, mask, counts: assign(x, (slice(None), mask[0]), x[:, :2] * 2),
    "no values": lambda x, mask, counts: assign(x, x > 9, x.new_empty(0)),
    "mask on the CPU": lambda x, mask, counts: assign(x, MASK, -1),
    "index on the CPU": lambda x, mask, counts: x[:, COUNTS],
    "accumulate": lambda x, mask, counts: x.index_put([mask], x[0, 0], accumulate=True),
    "masked_scatter": lambda x, mask, counts: x.masked_scatter(mask, x * 2),
    "nonzero_static": lambda x, mask, counts: x.nonzero_static(size=11),
    "output_size": lambda x, mask, counts: x.repeat_interleave(counts, 1, output_size=7),
}


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        pytest.param(function, runs, id=name)
        for runs, table in enumerate([NO_READ, ONE_READ])
        for name, function in table.items()
    ],
)
def test_reads(function, runs):
    actual = function(*to(XLA, (X, MASK, COUNTS)))
    assert (metrics.counter_value("ExecuteComputation") or 0) == runs
    assert_close(actual, function(*to("cpu", (X, MASK, COUNTS))))
    assert metrics.executed_fallback_ops() == []


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, mask: assign(x, mask, x[0] + 1), RuntimeError, "got 4 values for a mask"),
        (lambda x, mask: assign(x, mask[0], 1.0), IndexError, "shape of the mask"),
        (lambda x, mask: x.masked_scatter(mask, x[0]), RuntimeError, "got 4 elements for a mask"),
        (lambda x, mask: x.take(x.long() * 9), IndexError, r"aten::take .* \[-12, 12\)"),
        (lambda x, mask: x[0].long().bincount(), RuntimeError, "non-negative"),
        (lambda x, mask: x[0].long().repeat_interleave(x[0].long()), RuntimeError, "negative"),
        (
            lambda x, mask: torch.repeat_interleave(mask[0].long(), output_size=3),
            RuntimeError,
            "output_size",
        ),
        (lambda x, mask: torch._assert_async(mask.all(), "not all"), RuntimeError, "not all"),
    ],
)
@pytest.mark.filterwarnings("error:.*is a fault of")
def test_bad_data_raises_by_the_next_wait(function, error, message):
    x, mask = to(XLA, (X, MASK))
    with pytest.raises(error, match=message):
        _kept = function(x, mask)
        torch_xlaplugin.sync(wait=True)
    assert_close(mask.sum(), MASK.sum())


def test_an_assertion_that_holds_costs_no_read():
    torch._assert_async(MASK.to(XLA).any())
    assert not metrics.counter_value("ExecuteComputation")
    torch_xlaplugin.sync(wait=True)


def test_foreach_takes_lists_that_span_devices():
    def step(x):
        on_host = torch.ones(2)
        torch._foreach_mul_([x, on_host], 3)
        torch._foreach_addcmul_([x], [x], [x], torch.tensor([0.5]))
        return x, on_host

    assert_like_eager(step, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: torch.add(x, x, alpha=k / 8).clamp(-k, k).pow(k).masked_fill(x > k, k / 8),
        lambda x, k: x.roll(k, 1).tril(k - 3).lerp(x, k / 8) + torch.full_like(x, k),
        lambda x, k: torch.nn.functional.hardtanh(x, -k, k) * torch.nn.functional.elu(x, k),
        lambda x, k: assign(x * 1, x > 0, k).xlogy(k).nan_to_num(k),
        lambda x, k: torch._foreach_addcdiv([x], [x], [x + 9], [k / 8]),
    ],
)
def test_a_number_that_keeps_changing_stops_compiling(function):
    for k in range(2, 7):
        if k == 4:
            compiles = samples("CompileTime")
        assert_like_eager(lambda x, k=k: function(x, k), X)
    assert samples("CompileTime") == compiles
