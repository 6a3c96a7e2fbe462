"""Small random programs train through the switch to a compiled step just as they do in eager.

`make sweeps` tries many more seeds.
"""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, running
from torch import nn, optim

import torch_xlaplugin as xla
from torch_xlaplugin._base import statistics
from torch_xlaplugin._executor.tiering import policy

pytestmark = pytest.mark.cpu

WIDTH, STEPS = 6, 22
OPTIMIZERS = [
    optim.Adam,
    functools.partial(optim.AdamW, fused=True),
    functools.partial(optim.SGD, momentum=0.9, fused=True),
    optim.NAdam,
    functools.partial(optim.SGD, momentum=0.5, weight_decay=0.01, foreach=True),
    functools.partial(optim.AdamW, amsgrad=True),
    optim.Adafactor,
    optim.RMSprop,
]
LAYERS = [nn.Tanh, nn.GELU, nn.SiLU, lambda: nn.LayerNorm(WIDTH), lambda: nn.BatchNorm1d(WIDTH)]


def network(rng):
    layers = [nn.Embedding(WIDTH, WIDTH)]
    for _ in range(rng.randint(5, 7)):
        layers += nn.Linear(WIDTH, WIDTH), nn.Tanh(), rng.choice(LAYERS)()
    return nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)).double()


def train(model, device, make_optimizer, batches, seed):
    rng, model = random.Random(seed), model.to(device)
    model[-1].weight = model[0].weight
    model[4].weight.data = model[1].weight.data  # Two parameters over one storage.
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    schedule = optim.lr_scheduler.StepLR(optimizer, rng.choice([1, 15]), 0.9)
    reads_first, zeroes_last, marks = (rng.random() < 0.5 for _ in range(3))
    losses = []
    for ids, labels in batches:
        try:
            if not zeroes_last:
                optimizer.zero_grad()
            loss = F.cross_entropy(model(ids.to(device)), labels.to(device)[1:])
            loss.backward()
            if reads_first:
                loss.item()
            optimizer.step()
            schedule.step()
            if zeroes_last:
                optimizer.zero_grad()
            if marks and device == XLA:
                xla.sync()
            losses.append(loss.item())
        except IndexError:
            losses.append(-1.0)
    return losses, model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(4, 80))]
)
@pytest.mark.sampled(2)
def test_training_with_tied_weights_and_bad_batches(seed, monkeypatch):
    monkeypatch.setattr(policy, "cost_ns", lambda operators: 5e5)
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model, make_optimizer = network(rng), OPTIMIZERS[seed % len(OPTIMIZERS)]
    batches = [(torch.randint(WIDTH, (8,)), torch.randint(WIDTH, (9,))) for _ in range(STEPS)]
    for step in rng.randrange(3), rng.randrange(3, 12), STEPS - 3:
        rng.choice(batches[step])[rng.choice([0, 4])] = rng.choice([WIDTH, -7])
    expected = train(copy.deepcopy(model), "cpu", make_optimizer, batches, seed)
    with running("auto"):
        actual = train(model, XLA, make_optimizer, batches, seed)
    assert_close(actual, expected, rtol=1e-6, atol=1e-8)
    counts = statistics.counters()
    assert counts["ExecuteComputation"] > counts["InterpretedRun"] > 0
