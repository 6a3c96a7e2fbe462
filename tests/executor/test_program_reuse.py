"""Changing numbers cost no compile, and updates reuse their buffers."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, samples

import torch_xlaplugin as xla
from torch_xlaplugin import runtime
from torch_xlaplugin._executor.compile import programs
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.debug import metrics

CHANGING = {
    "factor": lambda x, i: x * (0.1 * i),
    "alpha": lambda x, i: x.add(x, alpha=i),
    "sign and range": lambda x, i: x + (-300.0) ** i,
    "cpu scalar": lambda x, i: x * torch.tensor(i / 3),
    "fill": lambda x, i: torch.full_like(x, i),
    "row": lambda x, i: x[i] * 2,
    "written column": lambda x, i: x.clone().index_fill_(0, x.new_zeros(1).long(), i)[:, i].add_(1),
    "exponent": lambda x, i: x.abs() ** (i / 2),
}


@pytest.mark.parametrize("function", CHANGING.values(), ids=CHANGING)
def test_a_changing_number_becomes_an_input(function):
    x = torch.randn(9, 9)
    for i in range(9):
        assert_close(function(x.to(XLA), i), function(x, i))
    assert samples("CompileTime") <= 2


BAKED = {
    "renorm": lambda x, n: x.renorm(2, 0, n),
    "in place": lambda x, n: x.clone().renorm_(2, 1, n),
    "linspace": lambda x, n: torch.linspace(0, n, 9, device=x.device) + x,
    "margin": lambda x, n: F.multi_margin_loss(x, x.argmax(1), margin=n),
    "celu": lambda x, n: F.celu(x, n),
    "logit": lambda x, n: x.sigmoid().logit(n / 4),
}


@pytest.mark.parametrize("function", BAKED.values(), ids=BAKED)
def test_a_changing_number_stops_costing_compiles_in_a_decomposition_too(function):
    x, compiles = torch.randn(9, 9), []
    for i in range(1, 10):
        assert_close(function(x.to(XLA), i / 7), function(x, i / 7))
        compiles.append(samples("CompileTime"))
    assert compiles[-1] == compiles[3]


def test_old_programs_go_before_the_memory_maps_run_out(monkeypatch):
    limit = (programs._count_maps() + 150) * 4 // 3
    monkeypatch.setattr(programs, "max_maps", lambda: limit)
    for size in range(1, 25):
        monkeypatch.setattr(executor.programs, "_spare_maps", 0)
        x = torch.randn(size, 37)
        assert_close(x.to(XLA).softmax(1).cumsum(1), x.softmax(1).cumsum(1))
    if runtime.device_type() == "CPU":
        assert len(executor.programs.entries) < 24
    assert programs._count_maps() < limit


def test_numbers_that_start_to_change_one_by_one_stop_costing_compiles():
    for changed in range(12):
        x = torch.zeros(5).to(XLA)
        for i in range(12):
            x = x + (2.0 if i < changed else 1.0)
        assert x[0].item() == 12 + changed
    assert samples("CompileTime") <= 5


def test_equal_looking_numbers_are_told_apart():
    x = torch.ones(1, dtype=torch.int32).to(XLA)
    assert [(x * n).dtype for n in (1, 1.0, True)] == [torch.int32, torch.float32, torch.int32]
    assert [(x * zero).signbit().item() for zero in (0.0, -0.0, 0.0)] == [False, True, False]


def test_a_cpu_scalar_is_read_at_the_call():
    factor = torch.tensor(2.0)
    y = torch.ones(1, device=XLA) * factor
    factor.fill_(5)
    assert y.item() == 2


def _donated():
    xla.sync(wait=True)
    return metrics.metric_data("InputOutputAliasCount")[2][-1][1]


def test_an_update_gives_its_buffer_to_the_new_value():
    a, b = torch.ones(4, device=XLA), torch.zeros(4, device=XLA)
    xla.sync()
    a.add_(1)
    b[1:].add_(a[1:])
    assert _donated() == 2
    assert (a.tolist(), b.tolist()) == ([2] * 4, [0, 2, 2, 2])


def test_a_buffer_that_another_tensor_holds_is_not_donated():
    x = torch.ones(4, device=XLA)
    xla.sync()
    backup = x.clone()
    x.add_(1)
    assert _donated() == 0
    assert (x.tolist(), backup.tolist()) == ([2] * 4, [1] * 4)


def test_a_swap_survives_donation():
    a, b = torch.ones(4, device=XLA), torch.zeros(4, device=XLA)
    xla.sync()
    old = a * 1
    a.copy_(b * 1)
    b.copy_(old)
    assert _donated() == 2
    assert (a.tolist(), b.tolist(), old.tolist()) == ([0] * 4, [1] * 4, [1] * 4)
