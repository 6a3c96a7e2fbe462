"""Operators that XLA's partitioner gets wrong unless `partitioner.py` guards them."""

import pytest
import torch
import torch.nn.functional as F
from jobs import spmd
from support import assert_close

import torch_xlaplugin.distributed.spmd as xs


def with_nan(x):
    return torch.where(x == x[-1, -1], torch.nan, x)


def gradients(function):
    def run(*operands):
        leaves = [t.requires_grad_() for t in operands if t.is_floating_point()]
        return torch.autograd.grad(function(*operands).cos().sum(), leaves)

    return run


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


INDEX = torch.tensor([0, 1, 1, 3, 2])

CASES = {
    "counts": (lambda i: i.new_zeros(6).index_add(0, i, torch.ones_like(i)), INDEX),
    "products": (lambda x, i: x.scatter_reduce(0, i, x + 1, "prod"), floats(5), INDEX),
    "embedding": (gradients(lambda w, i: F.embedding(i, w) + 1), floats(6, 3), INDEX),
    "scattered NaN": (
        lambda x, i: x.new_zeros(4, 4).index_reduce(0, i, with_nan(x), "amax"),
        floats(4, 4),
        INDEX[:4],
    ),
    "NaN": (lambda x: [f(with_nan(x)) for f in (torch.amax, torch.min)], floats(4, 4)),
    "xor": (lambda x: torch.hash_tensor(x).view(torch.int64), floats(4, 4)),
    "transposed convolution": (
        gradients(lambda x, w: F.conv_transpose2d(x, w, None, 2, 2, 1)),
        floats(1, 3, 4, 4),
        floats(3, 3, 3, 3),
    ),
    "grouped convolution": (
        gradients(lambda x, w: F.conv2d(x, w, stride=(3, 2), groups=2)),
        floats(2, 4, 6, 6),
        floats(6, 2, 3, 3),
    ),
    "fft": (lambda x: (torch.fft.fft2(x), torch.fft.irfft(x, dim=0)), floats(5, 6, 7)),
}


@spmd
@pytest.mark.parametrize("name", CASES)
def test_a_guarded_operator_matches_eager(name):
    function, *operands = CASES[name]
    mesh = xs.Mesh(range(4), (2, 2))
    sharded = [operand.to("xla") for operand in operands]
    for tensor in sharded:
        xs.mark_sharding(tensor, mesh, [0, *[None] * (tensor.ndim - 2), 1][: tensor.ndim])
    assert_close(function(*sharded), function(*map(torch.clone, operands)), atol=1e-5, rtol=1e-5)


@spmd
def test_a_grouped_convolution_whose_channels_are_split():
    mesh = xs.Mesh(range(4), (2, 2))
    function = gradients(lambda x, w: F.conv1d(x, w, None, 3, 1, 2, groups=2))
    x, weight = floats(4, 8).to("xla"), floats(2, 2, 3).to("xla")
    xs.mark_sharding(x, mesh, (None, (0, 1)))
    xs.mark_sharding(weight, mesh, (1, 0, None))
    assert_close(function(x, weight), function(floats(4, 8), floats(2, 2, 3)), atol=1e-5, rtol=1e-5)
