"""A step that is too large for memory keeps its state on many devices too."""

import pytest
import torch
from jobs import Job, spmd
from support import too_much

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
import torch_xlaplugin.distributed.spmd as xs


@spmd
def test_sharded_state_stays_whether_it_is_old_or_new():
    mesh = xs.get_1d_mesh("all")
    old, new = torch.arange(6.0).to("xla"), torch.arange(6.0, device="xla") * 2
    for each in (old, new):
        xs.mark_sharding(each, mesh, ("all",))
    step = too_much(old + new)
    old.add_(step)
    new.add_(step)
    with pytest.raises(torch.OutOfMemoryError):
        xla.sync()
    assert (old.tolist(), new.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 2, 4, 6, 8, 10])


def refused_with_collectives():
    weight = torch.ones(3).to("xla")
    weight.add_(xm.all_reduce("sum", too_much(weight)))
    with pytest.raises(torch.OutOfMemoryError):
        xla.sync()
    assert weight.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="has to be started again"):
        weight.add_(xm.all_reduce("sum", weight * 2)).tolist()
    assert weight.tolist() == [1, 1, 1]


def test_a_rank_keeps_its_weights_and_sends_nothing_more():
    job = Job(processes=2, devices=1, spmd=False)  # No other test can use it afterwards.
    try:
        job.run(refused_with_collectives, {})
    finally:
        job.kill()
