"""The float32 kernels that we write ourselves, where their arithmetic is not eager's."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    XLA,
    assert_close,
    assert_like_eager,
    attended,
    calls,
    latest_program,
    to,
    whole_numbers,
)

pytestmark = pytest.mark.cpu


def convolved(x, weight, grad, padding=1):
    y = F.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=padding)
    return y, *torch.autograd.grad(y, [x, weight], grad)


def operands(make, batch, inputs, outputs, height, width, padding=(1, 1)):
    sizes = height + 2 * padding[0] - 2, width + 2 * padding[1] - 2
    shapes = (batch, inputs, height, width), (outputs, inputs, 3, 3), (batch, outputs, *sizes)
    return [make(shape) for shape in shapes]


def test_a_tap_that_meets_no_gradient_gets_exactly_none():
    x, weight, grad = operands(torch.rand, 2, 16, 16, 8, 8)
    x[:, :, 4:], grad[:, :, :4] = 0, 0
    of_weight = convolved(*to(XLA, [x, weight, grad]))[2].cpu()
    assert of_weight[:, :, 0].all()
    assert not of_weight[:, :, 1:].any()


def test_sums_of_whole_numbers_are_exact_and_sums_of_positive_terms_positive():
    x, weight = torch.randint(256, (2, 64, 11, 13)), torch.randint(1, 128, (16, 64, 3, 3))
    assert_like_eager(F.conv2d, x.float(), weight.float(), rtol=0, atol=0)
    x = F.one_hot(torch.randint(8, (2, 21, 23)), 8).permute(0, 3, 1, 2).float()
    weight = (10 * torch.randn(8, 72)).softmax(1).view(8, 8, 3, 3)
    assert_like_eager(F.conv2d, x, weight, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((3, 19, 7, 9), (3, 3), {"padding": 1}),
        ((2, 8, 20, 31), (5, 2), {"stride": (2, 3), "padding": (3, 1)}),
        ((1, 11, 9, 8), (3, 3), {"stride": 2, "dilation": (3, 2)}),
        ((2, 9, 3, 3), (1, 1), {"stride": 4, "padding": 5}),
        ((5, 16, 70), (4,), {"padding": 3}),
    ],
)
def test_depthwise_convolutions_of_small_planes(shape, taps, options):
    def convolve(x, weight):
        function = F.conv2d if x.ndim == 4 else F.conv1d
        y = function(x.requires_grad_(), weight.requires_grad_(), groups=len(weight), **options)
        return y, torch.autograd.grad(y, [x, weight], y.detach())

    tensors = map(whole_numbers, [shape, (shape[1], 1, *taps)])
    assert_like_eager(convolve, *tensors, rtol=0, atol=0)
    assert calls("depthwise") == 3


@pytest.mark.parametrize(
    ("shape", "filters", "options", "kernel"),
    [
        ((3, 5, 40, 37), (7, 3, 3), {"padding": 1}, "convolution_backward"),
        ((1, 3, 21, 30), (6, 5, 2), {"stride": (2, 3), "padding": (3, 4)}, "convolution_backward"),
        ((2, 4, 19, 18), (5, 3, 3), {"stride": 2, "dilation": (3, 2)}, "convolution_backward"),
        ((2, 6, 300), (4, 4), {"padding": 3}, "convolution_backward"),
        ((3, 70, 6, 7), (65, 1, 1), {}, "skipping_matmul"),
        ((2, 5, 3, 4, 5), (9, 1, 1, 1), {}, "mm"),
    ],
)
def test_convolutions_with_channels_innermost(shape, filters, options, kernel):
    def convolve(x, weight):
        function = getattr(F, f"conv{x.ndim - 2}d")
        y = function(x.requires_grad_(), weight.requires_grad_(), **options)
        return y, torch.autograd.grad(y, [x, weight], y.detach())

    tensors = map(whole_numbers, [shape, (filters[0], shape[1], *filters[1:])])
    assert_like_eager(convolve, *tensors, rtol=0, atol=0)
    assert calls(kernel)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [(1, 7, 3), (1, 259, 2311), (3, 131, 203), (8, 64, 1030), (70, 1, 900), (2, 20000, 1)],
)
def test_thin_products(rows, inner, columns, execution, two_threads):
    x, weight, bias = map(whole_numbers, [(rows, inner), (columns, inner), (columns,)])
    x[-1, 0], weight[0, -1] = torch.inf, torch.nan

    def products(x, weight, bias):
        by_rows = weight.T.contiguous()
        return (
            F.linear(x, weight, bias),
            x.T.contiguous().T @ by_rows,
            x[:, 1:] @ by_rows[1:, 1:],
            x @ by_rows[:, ::2],
            x @ by_rows[:1].expand(inner, columns),
            torch.addmm(bias, x, by_rows, beta=2),
            torch.addmm(x[:, :1], x, by_rows),
            torch.mm(x, by_rows, out=x.new_empty(0)),
        )

    assert_like_eager(products, x, weight, bias, rtol=0, atol=0)


def test_a_thin_product_of_unequal_sizes_raises_as_in_eager(execution):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(1x3 and 4x5\)"):
        torch.ones(1, 3, device=XLA) @ torch.ones(4, 5, device=XLA)


def attention_operands(queries, keys, features, key_heads=2):
    q, grad = torch.randn(2, 3, 4, queries, features)
    return q, *torch.randn(2, 3, key_heads, keys, features), grad


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "features", "key_heads"),
    [
        ("none", 65, 65, 64, 4),
        ("none", 400, 1, 1, 1),
        ("causal", 56, 56, 20, 2),
        ("causal", 100, 37, 7, 1),
        ("causal", 50, 131, 33, 4),
        ("padding", 9, 1024, 16, 2),
        ("blind", 49, 43, 8, 2),
    ],
)
def test_short_attention_is_as_near_the_truth_as_float32_allows(
    kind, queries, keys, features, key_heads
):
    masks = {
        "padding": (torch.arange(keys) < torch.tensor([[1], [500], [1024]])).view(3, 1, 1, keys),
        "blind": torch.randn(4, queries, keys).index_fill(1, torch.tensor(3), -torch.inf),
    }
    given = *attention_operands(queries, keys, features, key_heads), masks.get(kind)
    found = [x.cpu().double() for x in attended(*to(XLA, given), causal=kind == "causal")]
    assert "short_attention" in latest_program()
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in given]
    for actual, expected in zip(found, attended(*wide, causal=kind == "causal"), strict=True):
        assert_close(actual, expected, rtol=0, atol=4e-6 * max(expected.abs().max().item(), 10))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e4])
def test_short_attention_spreads_what_is_not_finite_as_eager_does(value):
    q, k, v, _ = attention_operands(20, 21, 8)
    q[0, 1, 2, 3] = k[1, 0, 20, 0] = v[2, 1, 4, 5] = value
    found = F.scaled_dot_product_attention(*to(XLA, (q, k, v)), enable_gqa=True)
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5
    assert_close(found, scores.softmax(-1) @ v.repeat_interleave(2, 1), rtol=1e-4, atol=1e-4)


def normalized(x, grad, weight, bias, rank=1):
    leaves = [each.requires_grad_() for each in (x, weight, bias) if each is not None]
    y = F.layer_norm(x, x.shape[-rank:], weight, bias)
    return y, *torch.autograd.grad(y, leaves, grad)


@pytest.mark.parametrize(
    ("shape", "rank", "given", "offset"),
    [
        ((7, 131, 96), 1, (True, True), 0),
        ((500, 21), 1, (True, False), 100),
        ((90, 7, 19), 2, (False, True), 0),
        ((1, 8192), 1, (False, False), -3),
    ],
)
def test_layer_norm_is_as_near_the_truth_as_float32_allows(shape, rank, given, offset):
    x, grad = torch.randn(2, *shape)
    operands = x + offset, grad, *(torch.randn(shape[-rank:]) if has else None for has in given)
    found = [each.cpu().double() for each in normalized(*to(XLA, operands), rank)]
    assert calls("layer_norm") and calls("layer_norm_backward")
    wide = [None if each is None else each.double() for each in operands]
    for actual, expected in zip(found, normalized(*wide, rank), strict=True):
        bound = 1e-6 * (1 + abs(offset) / 10) * expected.abs().max().item()
        assert_close(actual, expected, rtol=0, atol=bound)


def test_layer_norm_of_rows_that_are_constant_or_not_finite():
    x, grad = torch.randn(2, 300, 37)
    x[0], x[1, 0], x[2, 36], x[3, 5] = 1e6 / 3, torch.inf, torch.nan, -torch.inf
    y, d_x = normalized(*to(XLA, (x, grad)), None, None)
    expected = normalized(x, grad, None, None)
    assert y[0].eq(0).all() and y[1:4].isnan().all() and d_x[1:4].isnan().all()
    assert_close([y[4:], d_x[4:]], [each[4:] for each in expected], rtol=1e-4, atol=1e-5)
