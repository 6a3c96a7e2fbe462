"""On the CPU, transposes move past the work that follows them."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, twins, whole_numbers
from torch import nn

import torch_xlaplugin
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.experimental.scan import scan

pytestmark = pytest.mark.cpu


def transposed_sizes():
    """Of the arrays that the latest program reorders, once XLA has folded what it can."""
    text = next(reversed(executor.programs.entries.values())).executable.as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* transpose\(", text)
    return {math.prod(map(int, shape.split(","))) for shape in shapes}


def random_link(chooser, shape):
    """A function that keeps whole numbers small and exact."""
    rank = len(shape)
    order, axis = chooser.sample(range(rank), rank), chooser.randrange(rank)
    other = whole_numbers([chooser.choice([1, n, n]) for n in shape])
    factor = next((n for n in (2, 3) if shape[axis] % n == 0), 1)
    edges = [chooser.randrange(2) for _ in range(2 * chooser.randint(1, rank))]
    links = [
        lambda x: x + other.to(x.device),
        lambda x: torch.where(other.to(x.device) > 0, x, -x.flip(axis)),
        lambda x: x + torch.arange(x.numel(), device=x.device).view(shape) % 5,
        lambda x: x.unflatten(axis, (factor, -1)),
        lambda x: x.flatten(max(axis - 1, 0), axis),
        lambda x: x.reshape(shape[::-1]),
        lambda x: x.unsqueeze(axis),
        lambda x: x.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:]) + 1,
        lambda x: x[(slice(None),) * axis + (slice(shape[axis] // 3, None, 2),)],
        lambda x: torch.cat([x, x.narrow(axis, 0, 1) * 2], axis),
        lambda x: F.pad(x, edges, value=3),
        lambda x: x.sum(axis, keepdim=rank < 3),
        lambda x: x - x.amax(order[:2], keepdim=True),
        lambda x: x.cumsum(axis) % 7,
        lambda x: x + x.argmax(axis, keepdim=True),
    ]
    return chooser.choice([chooser.choice(links), lambda x: x.permute(order)])


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 40))]
)
def test_random_chains_give_eagers_values(seed):
    chooser, actual, expected = random.Random(seed), [], []
    for _ in range(8):
        x = whole_numbers([chooser.choice([1, 2, 3, 4, 6]) for _ in range(4)])
        y = x.to(XLA)
        for _ in range(14):
            link = random_link(chooser, x.shape)
            if link(x).ndim <= 6:
                x, y = link(x), link(y)
        actual.append(y * 1)
        expected.append(x)
    torch_xlaplugin.sync()
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("disabled", ["", "sunk_transposes"])
def test_activations_stay_channels_last_from_one_convolution_to_the_next(monkeypatch, disabled):
    monkeypatch.setenv("XLA_DISABLE_LOWERINGS", disabled)
    models = twins(
        nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU()),
            *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.GELU(), nn.Conv2d(16, 16, 1)),
        )
    )
    x = torch.randn(4, 3, 20, 20)
    for model, device in zip(models, ("cpu", XLA), strict=True):
        model(x.to(device)).square().mean().backward()
    torch_xlaplugin.sync()
    assert (4 * 16 * 20 * 20 in transposed_sizes()) == bool(disabled)
    expected, actual = ([p.grad for p in model.parameters()] for model in models)
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_the_body_of_a_loop_takes_and_gives_its_operands_in_their_own_order():
    def step(carry, x):
        return (carry.T + x).T, (carry * x.T).T

    def loop(carry, xs):
        if not carry.is_cpu:
            return scan(step, carry.T, xs.transpose(1, 2))
        carry, ys = carry.T, []
        for x in xs.transpose(1, 2):
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    assert_like_eager(loop, whole_numbers((5, 3)), whole_numbers((4, 3, 5)), rtol=0, atol=0)
