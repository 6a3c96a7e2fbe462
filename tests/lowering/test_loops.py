"""Runs of calls that repeat are compiled as loops, and give what they would one by one."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, twins, unbounded
from torch import nn

import torch_xlaplugin
from torch_xlaplugin._lowering.passes import loops


@pytest.fixture
def turns():
    """How many each loop has that the test has emitted."""
    found, emit = [], loops._loop_node

    def noting(loop, *rest):
        found.append(len(loop.iterations))
        return emit(loop, *rest)

    with mock.patch.object(loops, "_loop_node", noting):
        yield found


def gradients(model, x):
    y = model(x.requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: nn.LSTM(3, 5), 2),
        (lambda: nn.GRU(3, 5, bidirectional=True), 4),
        (lambda: nn.Sequential(*(m for _ in range(40) for m in (nn.Linear(3, 3), nn.Tanh()))), 2),
    ],
    ids=["lstm", "gru", "layers"],
)
def test_forward_and_backward_are_a_loop_each(make, count, turns):
    host, device = twins(make().double())
    x = torch.randn(40, 2, 3, dtype=torch.float64)
    assert_close(gradients(device, x.to(XLA)), gradients(host, x))
    assert len(turns) == count
    assert min(turns) >= 36


def test_numbers_offsets_and_values_from_two_turns_back(turns):
    def program(rows):
        older, old, kept = rows[0], rows[1], torch.zeros_like(rows)
        for t in range(len(rows)):
            older, old = old, (old * (0.5 + t / 100) - older * 0.25 + rows[t]).sin()
            kept[t] = old
        return kept, older

    assert_like_eager(program, torch.randn(50, 4, dtype=torch.float64))
    assert len(turns) == 1


def test_each_turn_draws_the_numbers_that_it_would_alone(turns):
    def program(cut):
        torch.manual_seed(1)
        x = torch.ones(64, device=XLA)
        for _ in range(40):
            x = F.dropout(x, 0.1) * 0.5 + 1
            cut()
        return x.cpu()

    assert torch.equal(program(lambda: None), program(torch_xlaplugin.sync))
    assert turns


def test_a_bad_index_in_one_turn_is_raised_and_keeps_the_state(turns):
    table, state = torch.randn(5, 4).to(XLA), torch.ones(4).to(XLA)
    ids = unbounded(torch.zeros(40, 1).index_fill(0, torch.tensor(20), 5))
    x = state
    for row in ids:
        x = (x + F.embedding(row, table)[0]).tanh()
    state += 1
    with pytest.raises(IndexError, match=r"aten::embedding got an index outside \[0, 5\)"):
        x.cpu()
    assert (state.tolist(), len(turns)) == ([1] * 4, 1)


def test_large_weights_are_not_stacked(turns):
    weights = [torch.eye(300).to(XLA) for _ in range(50)]
    x = torch.ones(2, 300).to(XLA)
    for weight in weights:
        x = (x @ weight).relu()
    assert (x.sum().item(), turns) == (600, [])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled(3)
def test_random_bodies_with_irregular_turns(seed):
    def program(rows):
        rng, values, kept = random.Random(seed), list(rows[:4]), []
        body = [
            (rng.choice([torch.add, torch.mul, torch.maximum]), *rng.choices(range(4), k=3))
            for _ in range(3)
        ]
        for t in range(60):
            for function, a, b, target in body:
                # Equal calls, whose operands come from somewhere else.
                b = (b + 1) % 4 if rng.random() < 0.01 else b
                values[target] = function(values[a], values[b] - rows[t]).cos()
            kept += [values[0]] * (rng.random() < 0.3)
        return values, kept

    assert_like_eager(program, torch.randn(60, 3, dtype=torch.float64))


def test_one_large_value_that_is_kept_does_not_keep_every_turns(turns):
    x = torch.ones(1 << 17).to(XLA)
    for turn in range(60):
        x = (x + 1) * 0.5
        if turn == 30:
            kept = x
    assert (x[0].item(), kept[0].item(), turns) == (1, 1, [])
