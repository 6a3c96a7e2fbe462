"""Random programs at random sizes, forward and backward, with NaN in the padding."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, spoiled_padding, to

from torch_xlaplugin.debug import metrics

WIDTH = 6


def attended(x, causal):
    heads = x.reshape(*x.shape[:2], 2, -1).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads.flip(2), heads * 2, is_causal=causal)
    return y.transpose(1, 2).flatten(2)


def overwritten(x):
    x = x.clone()
    x[1:, x.shape[1] // 3 : x.shape[1] // 3 + 2] = x[:-1, :2] * 2
    x[:, 1:-1, 2:4] += 1
    return x


def selected(x):
    rows = x[(torch.arange(x.shape[1]) % 3 != 1).expand(x.shape[:2]).to(x.device)]
    return x + rows.mean(0)


def passed_along_edges(x):
    edges = (torch.arange(2 * x.shape[1] + 5) * 7 % x.shape[1]).to(x.device)
    return torch.zeros_like(x).index_add(1, edges.flip(0), x[:, edges]) / 3


def classified(x):
    labels = (torch.arange(x.shape[0] * (x.shape[1] - 1)) % (WIDTH + 1) - 1).to(x.device)
    return x * F.cross_entropy(x[:, :-1].reshape(-1, WIDTH), labels, ignore_index=-1)


def as_image(function):
    return lambda x, w: function(x.permute(2, 0, 1)[None], w)[0].permute(1, 2, 0)


def kernel(w):
    return w[:, :, None, None] * w[:3, :3] / 3


# Each takes and gives (batch, length, WIDTH), and has a square weight to use.
STEPS = {
    "linear": lambda x, w: F.linear(x, w, w[0]).tanh(),
    "sequence first": lambda x, w: F.linear(x.transpose(0, 1).contiguous(), w).transpose(0, 1),
    "layer norm": lambda x, w: F.layer_norm(x, [WIDTH], w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x.mT, None, None, w[0], w[1], True).mT,
    "softmax": lambda x, w: x.softmax(1) + x.log_softmax(0) / 4,
    "statistics": lambda x, w: (x - x.mean(1, True)) / (1 + x.std((0, 1))) + x.amax(0) / 2,
    "cumulative": lambda x, w: x.cumsum(1) / x.shape[1],
    "scores": lambda x, w: (x @ x.mT).tril().sigmoid() @ x / x.shape[1],
    "attention": lambda x, w: attended(x, causal=False),
    "causal attention": lambda x, w: attended(x, causal=True),
    "shift": lambda x, w: torch.cat([x[:, 1:], x[:, -1:].sin()], 1),
    "double": lambda x, w: torch.cat([x, x.cos()], 1)[:, ::2],
    "grow": lambda x, w: torch.cat([w[None, :2].expand(len(x), -1, -1), x], 1),
    "roll": lambda x, w: x.roll(2, 1) + x.flip(0, 1),
    "pad": lambda x, w: F.pad(x, (0, 0, 2, -1, 1, 0), value=0.5),
    "write": lambda x, w: overwritten(x),
    "sort": lambda x, w: x.sort(1, descending=True).values + x.topk(2, 1).values.sum(1, True),
    "argmax": lambda x, w: x + x.gather(1, x.argmax(1, True)),
    "positions": lambda x, w: x + w[torch.arange(x.shape[1], device=x.device) % WIDTH],
    "flatten": lambda x, w: x.flatten().roll(1).view(x.shape[1], len(x), WIDTH),
    "mask": lambda x, w: selected(x),
    "edges": lambda x, w: passed_along_edges(x),
    "loss": lambda x, w: classified(x),
    "convolution": as_image(lambda x, w: F.conv2d(x, kernel(w), w[0], padding=1).tanh()),
    "strided": as_image(lambda x, w: F.conv2d(x, kernel(w), None, (1, 2), (1, 3)).tanh()),
    "transposed": as_image(lambda x, w: F.conv_transpose2d(x, kernel(w)).tanh()),
    "max pool": as_image(lambda x, w: F.max_pool2d(x, (1, 3), (1, 2), (0, 1), ceil_mode=True)),
    "nearest": as_image(lambda x, w: F.interpolate(x, scale_factor=(1.0, 1.04))),
    "bilinear": as_image(lambda x, w: F.interpolate(x, (9, 24), mode="bilinear")),
    "reflect": as_image(lambda x, w: F.pad(x, (2, 1, 1, 0), "reflect")),
    "replicate": as_image(lambda x, w: F.pad(x, (2, -1, 0, 2), "replicate")),
    "average pool": as_image(lambda x, w: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
}


def results(names, x, w):
    x.requires_grad_(), w.requires_grad_()
    y = x * w[0]
    for name in names:
        # The ramp keeps elements apart, since a tie may be broken either way.
        y = STEPS[name](y, w)
        y = y + torch.arange(y.shape[1], device=y.device)[:, None].double().sin() / 7
    return y.detach(), *torch.autograd.grad(y.sin().sum(), (x, w))


def check(names, chooser, runs=5):
    with spoiled_padding():
        for _ in range(runs):
            x = torch.randn(chooser.randint(3, 12), chooser.randint(17, 32), WIDTH).double()
            w = torch.randn(WIDTH, WIDTH).double()
            assert_close(results(names, *to(XLA, (x, w))), results(names, x, w))
    assert metrics.counter_value("PaddedRun") >= runs - 2


@pytest.mark.sweep
@pytest.mark.parametrize("name", STEPS)
def test_each_step_has_rules(name, caplog):
    with caplog.at_level("DEBUG", "torch_xlaplugin.shapes"):
        check([name], random.Random(name))
    assert not caplog.text


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 40))]
)
def test_a_random_program_matches_eager(seed):
    chooser = random.Random(f"{seed} {os.environ['CONFORMANCE_SEED']}")
    check(chooser.sample(list(STEPS), 4), chooser)
