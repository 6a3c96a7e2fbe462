import threading

import pytest
import torch
from support import XLA, samples

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.debug import metrics


@pytest.mark.parametrize("end", [xla.sync, xm.mark_step])
def test_a_step_is_one_run_and_an_empty_step_is_none(end):
    x = torch.ones(2, device=XLA) + 1
    end()
    end(wait=True)
    assert (samples("ExecuteTime"), metrics.counter_value("MarkStep")) == (1, 2)
    assert x.tolist() == [2, 2]


def test_waiting_does_not_end_the_step():
    x = torch.ones(2, device=XLA) + 1
    xm.wait_device_ops()
    assert samples("ExecuteTime") == 0
    assert x.tolist() == [2, 2]


def test_step_makes_a_block_or_a_function_one_program():
    x = torch.ones(2, device=XLA)

    @xla.step()
    def double():
        x.mul_(2)

    double()
    double()
    with pytest.raises(KeyError), xla.step():
        x.mul_(2)
        raise KeyError
    assert metrics.counter_value("ExecuteComputation") == 4
    assert x.tolist() == [8, 8]


def test_closures_run_once_and_in_order_after_their_step():
    seen = []
    x = torch.ones(1, device=XLA)
    xm.add_step_closure(lambda value: seen.append(value.item()), args=(x + 1,))
    xm.add_step_closure(lambda: seen.append(x.item()))
    assert seen == []
    xla.sync()
    xla.sync()
    assert seen == [2, 1]
    assert samples("ExecuteTime") == 1


def test_a_failing_closure_does_not_lose_the_others():
    seen = []
    xm.add_step_closure(lambda: 1 / 0)
    xm.add_step_closure(seen.append, (1,))
    with pytest.raises(ZeroDivisionError):
        xla.sync()
    xla.sync()
    assert seen == [1]


def test_an_asynchronous_closure_runs_beside_the_loop_and_cuts_nothing():
    seen, release = [], threading.Event()

    def report(value):
        release.wait()
        seen.append(value.item())

    x = torch.ones(1, device=XLA)
    xm.add_step_closure(report, (x + 1,), run_async=True)
    xla.sync()
    x.add_(5)
    assert seen == []
    release.set()
    xla.sync(wait=True)
    assert (seen, samples("ExecuteTime")) == ([2], 2)


def test_an_asynchronous_closures_error_reaches_the_loop():
    xm.add_step_closure(lambda: 1 / 0, run_async=True)
    with pytest.raises(ZeroDivisionError):
        xla.sync(wait=True)
