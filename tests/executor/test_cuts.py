"""Where steps end when the program does not say."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, samples, twins
from torch import nn

import torch_xlaplugin as xla
from torch_xlaplugin.debug import metrics


def test_a_read_runs_all_that_is_pending_once():
    x = torch.ones(2, device=XLA)
    a, b = x + 1, x * 3
    assert samples("ExecuteTime") == 0
    assert (a.tolist(), b.tolist(), b[1].item()) == ([2, 2], [3, 3], 3)
    xla.sync(wait=True)
    assert samples("ExecuteTime") == 1


def test_a_plain_loop_of_150_steps_needs_five_compiles_at_most():
    def train(net, data, labels):
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
        for i in range(150):
            optimizer.zero_grad()
            F.cross_entropy(net(data[i]), labels[i]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            schedule.step()
        return list(net.parameters())

    reference, net = twins(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)))
    data, labels = torch.randn(150, 8, 6), torch.randint(3, (150, 8))
    trained = train(net, data.to(XLA), labels.to(XLA))
    assert samples("TransferFromDeviceTime") == 0
    assert_close(trained, train(reference, data, labels), rtol=1e-4, atol=1e-5)
    assert samples("CompileTime") <= 5
    assert metrics.executed_fallback_ops() == []


def _stepper():
    weight = torch.ones(2).to(XLA).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)

    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
        return weight

    return step


@pytest.mark.parametrize(
    "end", [lambda weight: xla.sync(), torch.Tensor.tolist], ids=["mark", "read"]
)
def test_a_loop_that_ends_its_own_steps_gets_no_extra_cut(end):
    generator, discriminator = _stepper(), _stepper()
    for _ in range(6):
        discriminator()
        end(generator())
    assert metrics.counter_value("ExecuteComputation") == 6


def test_several_updates_under_one_mark_settle_on_one_run():
    step = _stepper()
    for _ in range(4):
        metrics.clear_all()
        for _ in range(3):
            weight = step()
        xla.sync()
    assert metrics.counter_value("ExecuteComputation") == 1
    assert weight.tolist() == [-11, -11]


def test_a_million_operators_run_as_a_few_short_programs():
    x = torch.zeros(2, dtype=torch.int64, device=XLA)
    for _ in range(1_000_000):
        x = x + 1
    assert metrics.counter_value("ExecuteComputation") > 1000
    assert x.tolist() == [1_000_000] * 2
    assert samples("CompileTime") <= 5
    assert max(size for _, size in metrics.metric_data("TensorsGraphSize")[2]) <= 1024


def test_a_long_chain_that_never_repeats_is_compiled_in_bounded_pieces():
    choices = random.Random(0)
    x = torch.ones(2, device=XLA)
    for i in range(70_000):
        # Results that are dropped count towards the limit, and cost no compile time.
        choices.choice([torch.sin, torch.cos])(x)
        if i % 7000 == 0:
            x = x + 1
    assert x.tolist() == [11, 11]
    assert max(size for _, size in metrics.metric_data("TensorsGraphSize")[2]) <= 2


def test_a_long_pending_chain_can_be_dropped():
    x = torch.ones(1, device=XLA)
    for _ in range(60_000):
        x = x.neg()
    del x
    xla.sync(wait=True)
    assert samples("ExecuteTime") == 0
