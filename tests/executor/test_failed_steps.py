"""Errors that only a compile or a run can find."""

import dataclasses
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import XLA, unbounded

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._executor import flight
from torch_xlaplugin._executor.compile import compiler
from torch_xlaplugin._lowering.frontend.registry import LOWERINGS, aten

# Each takes a 3x3 tensor and one index.
INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put([i], x[0]),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "nll_loss": lambda x, i: F.cross_entropy(x[:1], i),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_late_error_names_its_operator_and_line(name):
    x = torch.eye(3).to(XLA)
    for bad in (3, -4, 2**32):
        with pytest.raises(
            (IndexError, RuntimeError), match=rf"aten::_?{name}.*test_failed_steps.py"
        ):
            INDEXED[name](x, unbounded([bad])).cpu()
    good = torch.tensor([2])
    torch.testing.assert_close(
        INDEXED[name](x, unbounded(good)).cpu(), INDEXED[name](x.cpu(), good)
    )


def _bad_lookup():
    return torch.ones(3).to(XLA)[unbounded([7])]


@pytest.mark.parametrize(
    "notice",
    [lambda: xla.sync(wait=True), torch.xla.synchronize, lambda: torch.ones(1).to(XLA).item()],
)
def test_an_error_is_raised_once_even_if_its_result_is_dropped(notice):
    _bad_lookup()
    with pytest.raises(IndexError, match="aten::index"):
        notice()
    notice()


def test_what_comes_from_a_bad_index_raises_when_read_and_stops_no_later_step():
    weight = torch.ones(1).to(XLA)
    weight.add_(1)
    bad = _bad_lookup()
    derived = bad * 2
    xla.sync()
    with pytest.raises(IndexError):
        xm.wait_device_ops()
    for lost in (bad, derived, bad):
        with pytest.raises(IndexError, match="aten::index"):
            lost.cpu()
    assert weight.add_(derived * 0 + 1).tolist() == [3]
    assert bad.fill_(4).tolist() == [4]


def test_a_late_error_belongs_to_its_thread():
    with ThreadPoolExecutor(1) as other:
        bad = other.submit(_bad_lookup).result()
        assert (torch.ones(2).to(XLA) * 2).sum().item() == 4
        with pytest.raises(IndexError):
            bad.cpu()
        with pytest.raises(IndexError):
            other.submit(torch.xla.synchronize).result()


def test_the_step_end_that_raises_does_not_depend_on_timing():
    def steps_until_raised(pause):
        _bad_lookup()
        for step in itertools.count():
            _held = torch.ones(3).to(XLA).cos()
            try:
                xla.sync()
            except IndexError:
                return step
            time.sleep(pause)

    assert [steps_until_raised(pause) for pause in (0, 0.05, 0)] == [2, 2, 2]


def test_a_failure_of_the_watcher_is_raised_and_hangs_no_read(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(flight.Flight, "_account", lambda *_: 1 / 0)
        (torch.ones(2).to(XLA) + 1).cpu()
    assert (torch.ones(2).to(XLA) + 2).tolist() == [3, 3]


def test_a_lowering_that_raises_by_mistake_says_so(monkeypatch):
    lowering = dataclasses.replace(
        LOWERINGS[aten.cumprod.default], function=lambda x, d, *, dtype: {}["typo"]
    )
    monkeypatch.setitem(LOWERINGS, aten.cumprod.default, lowering)
    with pytest.warns(UserWarning, match="cumprod.*runs on the CPU.*KeyError: 'typo'"):
        assert torch.ones(1, 1, 1, 31).to(XLA).cumprod(3).sum().item() == 31


def test_a_failed_compile_spoils_only_its_own_results(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("no such instruction")

    kept = torch.ones(17, device=XLA)
    xla.sync()
    lost = kept.cos() + 17
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "lower", refuse)
        with pytest.raises(RuntimeError, match="no such instruction"):
            xla.sync()
    for tensor in (lost, lost, lost * 2):
        with pytest.raises(RuntimeError, match="no such instruction"):
            tensor.cpu()
    assert kept.tolist() == [1] * 17
    torch.testing.assert_close((kept.cos() + 17).cpu(), torch.ones(17).cos() + 17)


def test_running_out_of_memory_raises_torchs_error():
    kept = torch.ones(3, device=XLA)
    xla.sync()
    # 512 TiB is more than a process can address, so nothing is really taken.
    huge = kept[0].expand(2**24, 2**23) + 1
    with pytest.raises(torch.OutOfMemoryError):
        xla.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        huge[0, 0].item()
    del huge
    assert (kept + 1).tolist() == [2] * 3


@pytest.mark.parametrize("keep", [lambda huge: huge, lambda huge: (huge @ huge).max()])
def test_what_came_before_a_failed_allocation_survives_it(keep):
    state = torch.ones(2).to(XLA)
    xla.sync()
    earlier = state * 3
    lost = keep(torch.randn(2**23, 2**23, device=XLA))
    state.add_(1)
    with pytest.raises(torch.OutOfMemoryError):
        xla.sync(wait=True)
    assert (earlier.tolist(), state.tolist()) == ([3, 3], [1, 1])
    with pytest.raises(torch.OutOfMemoryError):
        lost.flatten()[0].item()
