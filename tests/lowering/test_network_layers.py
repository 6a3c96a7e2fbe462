"""Layers with their gradients, at sizes and values that op_db leaves out."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, samples, unbounded


def with_gradient(function):
    def run(x, *rest):
        y = function(x.requires_grad_(), *rest)
        slope = torch.arange(y.numel()).cos().reshape(y.shape).to(y)
        return y, torch.autograd.grad(y, x, slope)

    return run


IMAGE_LAYERS = {
    "nearest doubling": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, large": lambda x: F.interpolate(x, (70, 101)),
    "bilinear, many taps back": lambda x: F.interpolate(x, (90, 3), mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, (2, 25), mode="bicubic", antialias=True),
    "reflect and crop": lambda x: F.pad(x, (4, -8, -1, 2), "reflect"),
    "replicate and crop": lambda x: F.pad(x, (-3, 2, 5, 0), "replicate"),
    "fold": lambda x: F.fold(F.unfold(x, (3, 2), 2, 1, (1, 3)), (9, 10), (3, 2), 2, 1, (1, 3)),
    "wide max pool": lambda x: F.max_pool2d(x, 7, 2, 3, ceil_mode=True),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, (4, 13)),
    "group norm": lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1] + 2, 0),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_image_layers(name):
    x = torch.randn(2, 4, 9, 10, dtype=torch.float64)
    assert_like_eager(with_gradient(IMAGE_LAYERS[name]), x)


@pytest.mark.parametrize("name", ["nearest, large", "wide max pool", "adaptive max pool"])
def test_ties_and_nan_stay_in_their_windows(name):
    x = torch.randn(1, 2, 9, 10).round()
    x[0, 0, :2, :2], x[0, 1, :6] = math.nan, -math.inf
    assert_like_eager(with_gradient(IMAGE_LAYERS[name]), x)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_on_the_edges_of_the_image(padding):
    def sample(grid, x):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=True)

    line = torch.tensor([-3, -1.5, -1, 0, 1, 1.25, 3])
    grid = torch.cartesian_prod(line, line).view(1, 7, 7, 2)
    assert_like_eager(with_gradient(sample), grid, torch.randn(1, 2, 5, 5))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_that_are_empty_or_all_padding(mode):
    def bags(table, index, offsets):
        return F.embedding_bag(index, table, offsets, mode=mode, padding_idx=2)

    index, offsets = torch.tensor([0, 2, 0, 3, 2, 1]), torch.tensor([0, 0, 4, 5, 6])
    assert_like_eager(with_gradient(bags), torch.randn(4, 3), index, offsets)


def test_ctc_loss_takes_new_lengths_without_a_compile():
    scores, targets = torch.randn(6, 3, 4), torch.tensor([1, 1, 2, 3, 3, 3, 3])
    compiles = []
    for frames, lengths in [([6, 4, 5], [3, 0, 4]), ([5, 6, 6], [2, 3, 2])]:

        def loss(x, targets, frames=frames, lengths=lengths):
            return F.ctc_loss(x.log_softmax(2), targets, frames, lengths, zero_infinity=True)

        assert_like_eager(with_gradient(loss), scores, targets)
        compiles.append(samples("CompileTime"))
    assert compiles[0] == compiles[1]


def test_batch_norm_from_the_statistics_of_two_replicas():
    x, grad, weight, bias = torch.randn(5, 3, 4), torch.randn(5, 3, 4), *torch.randn(2, 3)
    running = torch.zeros(3), torch.ones(3)
    there = [tensor.to(XLA) for tensor in (x, grad, weight, bias, *running)]
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    y = F.batch_norm(x, *running, weight, bias, training=True)
    expected = y, *torch.autograd.grad(y, leaves, grad), *running

    x, grad, weight, bias, *running = there
    parts = zip(*(torch.batch_norm_stats(part, 1e-5) for part in x.split(3)), strict=True)
    counts = torch.tensor([12, 8], device=XLA)
    moments = torch.batch_norm_gather_stats_with_counts(
        x, *map(torch.stack, parts), *running, 0.1, 1e-5, counts.float()
    )
    sums = torch.batch_norm_backward_reduce(grad, x, *moments, weight, True, True, True)
    of_input = torch.batch_norm_backward_elemt(grad, x, *moments, weight, *sums[:2], counts.int())
    y = torch.batch_norm_elemt(x, weight, bias, *moments, 1e-5)
    assert_close((y, of_input, *sums[2:], *running), expected)


def ints(*values):
    return unbounded(values)


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda x: F.nll_loss(x, ints(0, 3)), IndexError, "nll_loss"),
        (lambda x: F.multi_margin_loss(x, ints(0, -1)), IndexError, "multi_margin_loss"),
        (lambda x: F.multilabel_margin_loss(x[0], ints(0, 3, -1)), IndexError, "multilabel"),
        (lambda x: F.binary_cross_entropy(x + 1, x), RuntimeError, "between 0 and 1"),
        (lambda x: F.embedding_bag(ints(0, 2), x, ints(0)), IndexError, "embedding_bag"),
        (lambda x: F.embedding_bag(ints(0, 1), x, ints(0, 3)), RuntimeError, "offsets"),
        (lambda x: F.max_unpool1d(x[:1], ints([0, 2, 6]), 2), IndexError, "max_unpool"),
        (lambda x: F.ctc_loss(x[:, None], ints([3]), [2], [1]), IndexError, "ctc_loss"),
        (lambda x: F.ctc_loss(x[:, None], ints([1]), [3], [1]), RuntimeError, "input length"),
    ],
)
def test_values_out_of_range_raise(function, error, message):
    with pytest.raises(error, match=message):
        function(torch.full((2, 3), 0.5, device=XLA)).cpu()


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: F.layer_norm(x, [768], eps=1e-12),
        lambda x: F.group_norm(x, 1, eps=1e-12),
        lambda x: x.std(1),
    ],
)
def test_a_constant_row_has_no_spread(normalize):
    rows = torch.tensor([[0.1], [-1234.567]]).repeat(1, 768)
    assert not normalize(rows.to(XLA)).any()
