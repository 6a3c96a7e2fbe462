"""A step that is too large for the device is refused before it has changed anything."""

import copy
import gc

import pytest
import torch
from support import XLA, assert_close, to, too_much, twins
from torch import nn

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm


def network():
    layers = [nn.Linear(8, 8) for _ in range(9)]  # Enough for their biases to share a buffer.
    return nn.Sequential(nn.BatchNorm1d(8), *layers, nn.Linear(8, 3))


def train(model, optimizer, x, overflows=False):
    optimizer.zero_grad(set_to_none=False)
    y = model(x)
    (y.square().mean() + (too_much(y) if overflows else 0)).backward()
    optimizer.step()
    xla.sync(wait=True)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_weights_and_optimizer_state_stay_and_training_goes_on(steps_before):
    models, x = twins(network()), torch.randn(16, 8)
    theirs, ours = (torch.optim.AdamW(model.parameters(), eps=1e-3) for model in models)
    for _ in range(steps_before):
        train(models[0], theirs, x)
        train(models[1], ours, x.to(XLA))
    before = to("cpu", models[1].state_dict())
    with pytest.raises(torch.OutOfMemoryError):
        train(models[1], ours, x.to(XLA), overflows=True)
    assert_close(models[1].state_dict(), before, rtol=0, atol=0)
    train(models[0], theirs, x)
    train(models[1], ours, x.to(XLA))
    assert_close(models[1].state_dict(), models[0].state_dict())
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_so_do_tensors_whose_buffers_the_step_would_not_have_reused():
    start = torch.arange(6.0).view(2, 3)
    weight, turned, unread, follower = ((start + i).to(XLA) for i in range(4))
    best = weight.clone()
    xla.sync()
    weight.add_(too_much(weight))
    turned.t().mul_(weight.t())
    unread.copy_(weight * 2)
    follower.copy_(weight)
    with pytest.raises(torch.OutOfMemoryError):
        xla.sync()
    expected = [start, *(start + i for i in range(4))]
    assert_close([best, weight, turned, unread, follower], expected)


def test_a_model_that_is_initialised_in_the_same_step_keeps_its_first_weights():
    with torch.device(XLA):
        torch.manual_seed(1)
        expected = to("cpu", network().state_dict())
        torch.manual_seed(1)
        model = network()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(16, 8).to(XLA)
    with pytest.raises(torch.OutOfMemoryError):
        train(model, optimizer, x, overflows=True)
    assert_close(
        dict(model.named_parameters()), {n: expected[n] for n, _ in model.named_parameters()}
    )
    trained = copy.deepcopy(model).cpu()
    train(trained, torch.optim.SGD(trained.parameters(), 0.1), x.cpu())
    train(model, optimizer, x)
    assert_close(model.state_dict(), trained.state_dict())


def test_a_step_that_is_long_enough_to_run_in_pieces_keeps_its_state_too():
    state = torch.ones(2).to(XLA)
    xla.sync()
    total = state * too_much(state)
    for _ in range(9000):
        total = total + 1
    state.add_(total)
    with pytest.raises(torch.OutOfMemoryError):
        total.tolist()
    assert state.tolist() == [1, 1]


def test_the_memory_in_use_follows_the_tensors():
    gc.collect()
    xla.sync(wait=True)
    before = xm.get_memory_info()["bytes_used"]
    held = torch.rand(1 << 22, device=XLA)
    xla.sync(wait=True)
    info = xm.get_memory_info()
    assert info["bytes_used"] - before >= held.nbytes
    assert info["bytes_used"] <= info["peak_bytes_used"]
