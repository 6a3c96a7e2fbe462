"""Small state travels in one buffer, and nothing else can tell."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, running, samples, too_much, twins
from torch import nn

import torch_xlaplugin
from torch_xlaplugin._executor.compile import packed_buffers
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.debug import metrics


class Training:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 0.01)
        self.device = next(model.parameters()).device

    def step(self, label=1):
        x, y = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4), torch.tensor([0, label])
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(x.to(self.device)), y.to(self.device)).backward()
        self.optimizer.step()
        torch_xlaplugin.sync(wait=True)

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


@pytest.fixture
def both():
    return list(map(Training, twins(nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))).double())))


def test_a_step_that_follows_itself_joins_its_state_once(both):
    with mock.patch.object(packed_buffers, "_join", wraps=packed_buffers._join) as join:
        for training in both * 4:
            training.step()
    assert (join.call_count, len(join.call_args[0])) == (1, 48)
    assert (samples("CompileTime"), metrics.counter_value("CachedCompile")) == (1, 3)
    assert_close(both[1].state(), both[0].state())


def test_gradients_leave_in_one_buffer(both):
    both[1].step()
    executable = next(reversed(executor.programs.entries.values())).compiled.result()
    assert executable.out_tree.num_leaves == 3  # With the state and the status.


def read(model):
    return model[0].bias.tolist()


def evaluate(model):
    return model(torch.ones_like(model[0].weight)).sum().item()


def interpret(model):
    with running("interpret"):
        return evaluate(model)


def overwrite(model):
    return model[1].bias.data.mul_(0.5).clone()


def keep(model):
    return model[2].weight.detach().clone()


def swap(model):
    model[0].bias.data, model[1].bias.data = model[1].bias.data, model[0].bias.data


def gradients(model):
    return [param.grad.cpu() for param in model.parameters()]


@pytest.mark.parametrize("between", [read, evaluate, interpret, overwrite, keep, swap, gradients])
def test_whatever_comes_between_steps(both, between):
    def run(training):
        seen = []
        for _ in range(3):
            training.step()
            seen.append(between(training.model))
        return seen, training.state()

    assert_close(run(both[1]), run(both[0]))


def test_a_failed_step_leaves_every_member_as_it_was(both):
    for training in both:
        training.step()
        with pytest.raises(IndexError):
            training.step(label=9)
        training.step()
    assert_close(both[1].state(), both[0].state())


def test_a_spoiled_input_overwrites_no_member():
    state = [torch.full((3,), float(i)).to(XLA) for i in range(20)]

    doubled = []

    def add(amount):
        doubled[:] = [tensor * 2 for tensor in state]
        for tensor in state:
            tensor += amount
        torch_xlaplugin.sync(wait=True)

    add(torch.ones(1).to(XLA))
    spoiled = too_much(state[0])
    with pytest.raises(torch.OutOfMemoryError):
        torch_xlaplugin.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        add(spoiled)
    assert [tensor[0].item() for tensor in state] == list(range(1, 21))
    assert [tensor[0].item() for tensor in doubled] == list(range(2, 42, 2))
