"""Random chains of operators give eager's NaNs, infinities and integers.

XLA rewrites neighbouring operators and has other kernels for large tensors, so one operator on a
small tensor shows none of this. CHAINS=5000 runs more, and CHAINS_SEED others.
"""

import os
import random

import pytest
import torch
from support import XLA, assert_like_eager
from torch.utils._python_dispatch import TorchDispatchMode

CHAINS = int(os.environ.get("CHAINS", "120"))
SEED = int(os.environ.get("CHAINS_SEED", "0"))
_IN_A_PROGRAM = 10

_NUMBERS = [1, 2, 3, 0.5, -1, 7, 41, 0.3, 1e-20, 1e20, 2.0**23]
_SHAPES = [(1, 1), (3, 5), (7, 41), (64, 50), (2, 4096), (300, 37), (100, 1000), (1, 100_000)]


def _rows(function):
    return lambda x, y, c: function(x, 1, keepdim=True).expand_as(x)


# IEEE 754 fixes these results, so every bit must agree.
EXACT = {
    "x + c": lambda x, y, c: x + c,
    "x - c": lambda x, y, c: x - c,
    "c - x": lambda x, y, c: c - x,
    "x * c": lambda x, y, c: x * c,
    "x / c": lambda x, y, c: x / c,
    "x + y": lambda x, y, c: x + y,
    "x - y": lambda x, y, c: x - y,
    "x * y": lambda x, y, c: x * y,
    "x / y": lambda x, y, c: x / y,
    "y / x": lambda x, y, c: y / x,
    "x * x": lambda x, y, c: x * x,
    "x - x": lambda x, y, c: x - x,
    "x / x": lambda x, y, c: x / x,
    "x * row": lambda x, y, c: x * y[:1],
    "x / column": lambda x, y, c: x / y[:, :1],
    "x / element": lambda x, y, c: x / y[0, 0],
    "full / x": lambda x, y, c: torch.full_like(x, c) / x,
    "x / full": lambda x, y, c: x / torch.full_like(x, c),
    "x * mask": lambda x, y, c: x * (y > 0),
    "bfloat16 * mask": lambda x, y, c: (x.bfloat16() * (y > 0)).float(),
    "x * float mask": lambda x, y, c: x * (y > 0).float(),
    "mask / x": lambda x, y, c: (y > 0).float() / x[0, 0],
    "x / max": lambda x, y, c: x / x.amax(1, keepdim=True),
    "x - max": lambda x, y, c: x - x.max(),
    "square": lambda x, y, c: x**2,
    "reciprocal": lambda x, y, c: x.reciprocal(),
    "abs": lambda x, y, c: x.abs(),
    "neg": lambda x, y, c: -x,
    "relu": lambda x, y, c: x.relu(),
    "ceil": lambda x, y, c: x.ceil(),
    "floor": lambda x, y, c: x.floor(),
    "clamp": lambda x, y, c: x.clamp(-abs(c), abs(c)),
    "maximum": lambda x, y, c: x.maximum(y),
    "minimum": lambda x, y, c: x.minimum(y),
    "where": lambda x, y, c: torch.where(x > y, x, y),
    "max > x": lambda x, y, c: (x.maximum(y) >= x).float(),
    "bfloat16": lambda x, y, c: x.bfloat16().float(),
    "float16": lambda x, y, c: x.half().float(),
    "in bfloat16": lambda x, y, c: (x.bfloat16() * 3 + y.bfloat16()).float(),
    "in float64": lambda x, y, c: (x.double() / c * y.double()).float(),
    "amax": _rows(torch.amax),
    "amin": _rows(torch.amin),
    "columns": lambda x, y, c: x.amax(0).expand_as(x),
    "inf norm": lambda x, y, c: x.norm(torch.inf).expand_as(x),
}

# A chain ends with one of these. Their last bits may differ, so only the kinds of value must agree.
INEXACT = {
    "exp": torch.exp,
    "log exp": lambda x: x.exp().log(),
    "log sqrt": lambda x: x.sqrt().log(),
    "log pow": lambda x: x.pow(4).log(),
    "sqrt": torch.sqrt,
    "sqrt square": lambda x: (x * x).sqrt(),
    "square sqrt": lambda x: x.abs().sqrt().square(),
    "exp / exp": lambda x: x.exp() / x.exp(),
    "exp * exp": lambda x: x.exp() * (-x).exp(),
    "over pow": lambda x: x / x.abs().pow(2.5),
    "over sqrt": lambda x: x / x.sqrt(),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "tanh": torch.tanh,
    # The terms have one sign and cannot overflow, so their order does not matter.
    "sum": lambda x: x.relu().clamp(max=1e30).sum(1),
    "mean": lambda x: x.abs().clamp(max=1e30).mean(),
}

# Sums of small whole numbers are exact in any order.
ENDINGS = {
    "values": lambda x: x,
    "integers": lambda x: x.nan_to_num(0).clamp(-1e9, 1e9).long(),
    "count": lambda x: x.clamp(-50, 50).round().sum(1),
    "average": lambda x: x.clamp(-50, 50).round().mean(1),
    "argmax": lambda x: x.argmax(1),
}


def _values(draw, shape):
    kind = draw.choice(["normal", "large", "tiny", "whole", "multiples", "mixed"])
    x = torch.randn(shape)
    if kind == "whole":
        x = torch.randint(-40, 41, shape).float()
    elif kind == "multiples":
        x = torch.randint(1, 1000, shape).float() * 7 * 41
    elif kind != "normal":
        powers = {"large": (10, 30), "tiny": (-25, -10), "mixed": (-12, 12)}[kind]
        x = x * 10.0 ** torch.randint(*powers, shape)
    for special in (torch.nan, torch.inf, -torch.inf, 0):
        if draw.random() < 0.2:
            x.view(-1)[draw.randrange(x.numel())] = special
    return x


def _run(steps, ending, x, y):
    for name, number in steps:
        x = EXACT[name](x, y, number)
    return (INEXACT | ENDINGS)[ending](x)


class _Denormals(TorchDispatchMode):
    """The CPU platform flushes them, as differences.md says, so a chain may not meet one."""

    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if result.is_floating_point():
            self.seen |= bool(((result != 0) & (result.abs() < 2e-38)).any())
        return result


def _chain(number):
    draw = random.Random(f"{SEED} {number}")
    torch.manual_seed(draw.getrandbits(32))
    while True:
        shape = draw.choice(_SHAPES)
        x, y = _values(draw, shape), _values(draw, shape)
        names = draw.choices(list(EXACT), k=draw.randint(1, 4))
        steps = [(name, draw.choice(_NUMBERS)) for name in names]
        ending = draw.choice(list(draw.choice([INEXACT, ENDINGS])))
        with _Denormals() as denormals:
            _run(steps, ending, x, y)
        if not denormals.seen:
            return steps, ending, x, y


def _kinds(x):
    return torch.stack([x.isnan(), x == torch.inf, x == -torch.inf])


@pytest.mark.parametrize("first", range(0, CHAINS, _IN_A_PROGRAM))
@pytest.mark.sampled(6)
def test_random_chains(first):
    chains = [_chain(number) for number in range(first, first + _IN_A_PROGRAM)]
    results = [_run(steps, ending, x.to(XLA), y.to(XLA)) for steps, ending, x, y in chains]
    faults = []
    for chain, result in zip(chains, results, strict=True):
        actual, expected = result.cpu(), _run(*chain)
        differs = (_kinds(actual) != _kinds(expected)).any(0)
        if chain[1] in ENDINGS:
            differs |= (actual != expected) & ~expected.isnan()
        if differs.any():
            found = actual[differs][0].item(), expected[differs][0].item()
            faults.append(f"{chain[:2]} on {tuple(chain[2].shape)}: {found[0]}, not {found[1]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 2.0**23) - 2.0**23,
        lambda x: (x + 1) - 1,
        lambda x: x * 1e20 * 1e20,
        lambda x: x * torch.full_like(x, 1e-30) * 1e-15,
        lambda x: (torch.full_like(x, 21 * 41) / 41).ceil(),
        lambda x: torch.full_like(x, 41).outer(torch.ones_like(x)) / (x * 0 + 41)[:, None],
        lambda x: x.new_full((3, 64), 41) / (x * 0 + 41)[:, None],
        lambda x: (x * 0 + 41)[:, None].expand(3, 64) / (x * 0 + 41)[:, None].abs(),
        lambda x: (x * 0 + 41).expand(64, 3) / (x[0] * 0 + 41),
        lambda x: x / x[0] / x[0],
        lambda x: torch.ones(41, device=x.device).mean(),
    ],
)
def test_operators_are_applied_one_by_one(function):
    assert_like_eager(function, torch.tensor([1e-30, 1.3e-3, 1e30]), rtol=0, atol=1e-38)


def test_a_scaled_product_has_one_value_for_all_its_readers():
    def attend(q):
        return torch.baddbmm(q[:, :1, :1], q, q.mT, beta=0, alpha=0.3).softmax(-1).sum(-1)

    assert_like_eager(attend, torch.randn(2, 50, 4) * 1e6)


def test_rounding_to_bfloat16_counts_in_a_large_sum():
    x = torch.full((8, 4096), 1 + 2**-10)
    assert_like_eager(lambda x: x.bfloat16().float().sum(1), x, rtol=0, atol=0)
