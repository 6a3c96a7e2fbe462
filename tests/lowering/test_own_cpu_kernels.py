"""The float32 kernels that we write ourselves, where their arithmetic is not eager's."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_like_eager, calls, to, whole_numbers
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.cpu


def convolved(x, weight, grad, padding=1):
    y = F.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=padding)
    return y, *torch.autograd.grad(y, [x, weight], grad)


def operands(make, batch, inputs, outputs, height, width, padding=(1, 1)):
    sizes = height + 2 * padding[0] - 2, width + 2 * padding[1] - 2
    shapes = (batch, inputs, height, width), (outputs, inputs, 3, 3), (batch, outputs, *sizes)
    return [make(shape) for shape in shapes]


@pytest.fixture
def relaxed():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("sizes", "padding"),
    [
        ((3, 19, 21, 13, 10), (1, 1)),
        ((1, 9, 70, 12, 11), (0, 2)),
        ((5, 8, 8, 7, 131), (2, 0)),
        ((17, 11, 35, 2, 2), (1, 1)),
        ((9, 8, 9, 1, 1), (2, 2)),
        ((2, 600, 150, 15, 15), (1, 1)),
        ((4, 530, 140, 3, 4), (1, 1)),
    ],
)
def test_winograd_is_exact_on_small_whole_numbers(relaxed, sizes, padding):
    tensors = operands(whole_numbers, *sizes, padding)
    assert_like_eager(lambda *x: convolved(*x, padding), *tensors, rtol=0, atol=0)
    assert (calls("winograd"), calls("winograd_weight_grad")) == (2, 1)


@pytest.mark.parametrize("make", [torch.randn, torch.rand])
def test_winograd_rounds_about_as_much_as_eager(relaxed, make):
    tensors = operands(make, 4, 64, 48, 14, 14)
    exact = convolved(*(x.double() for x in tensors))
    actual, eager = to("cpu", convolved(*to(XLA, tensors))), convolved(*tensors)
    for ours, theirs, truth in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        assert (ours - truth).abs().max() <= 4 * (theirs - truth).abs().max()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 2.0**126])
@pytest.mark.parametrize("operand", range(3))
def test_winograd_leaves_what_is_not_finite_to_aten(relaxed, operand, value):
    tensors = operands(torch.ones, 2, 8, 8, 8, 8, (0, 0))
    tensors[operand][1, 2, 1, 1] = value
    assert_like_eager(lambda *x: convolved(*x, 0), *tensors)


def test_nothing_passes_through_a_masked_tap(relaxed):
    x, weight, grad = operands(torch.randn, 2, 16, 16, 8, 8)
    x[:, 1:, 4:], weight[:, 0, 2] = 0, 0
    x[:, :, 4:] *= 1e20
    assert_like_eager(lambda *x: convolved(*x)[0][:, :, :4], x, weight, grad, rtol=1e-4, atol=1e-4)


def test_a_tap_that_meets_no_gradient_gets_exactly_none():
    x, weight, grad = operands(torch.rand, 2, 16, 16, 8, 8)
    x[:, :, 4:], grad[:, :, :4] = 0, 0
    of_weight = convolved(*to(XLA, [x, weight, grad]))[2].cpu()
    assert of_weight[:, :, 0].all()
    assert not of_weight[:, :, 1:].any()


def test_by_default_sums_of_whole_numbers_are_exact_and_sums_of_positive_terms_positive():
    x, weight = torch.randint(256, (2, 64, 11, 13)), torch.randint(1, 128, (16, 64, 3, 3))
    assert_like_eager(F.conv2d, x.float(), weight.float(), rtol=0, atol=0)
    x = F.one_hot(torch.randint(8, (2, 21, 23)), 8).permute(0, 3, 1, 2).float()
    weight = (10 * torch.randn(8, 72)).softmax(1).view(8, 8, 3, 3)
    assert_like_eager(F.conv2d, x, weight, rtol=1e-5, atol=0)
    assert calls("winograd") == 0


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
    assert calls("channelwise") == 1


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
def test_thin_products(rows, inner, columns, way, two_threads):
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


def test_a_thin_product_of_unequal_sizes_raises_as_in_eager(way):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(1x3 and 4x5\)"):
        torch.ones(1, 3, device=XLA) @ torch.ones(4, 5, device=XLA)
