"""Gradients with rows of zeros, which the CPU's products and attention leave out."""

import pytest
import torch
from support import assert_like_eager, attended, calls, whole_numbers
from torch import nn

pytestmark = pytest.mark.cpu

ROWS = 300
KEPT = {
    "none": torch.zeros(ROWS, dtype=torch.bool),
    "firsts": torch.arange(ROWS) % 75 == 0,
    "unpadded": torch.arange(ROWS) % 50 < 23,
    "most": torch.arange(ROWS) % 6 > 0,
    "last half": torch.arange(ROWS) >= ROWS // 2,
}


def gradients(grad, x, weight):
    """Of a linear layer's input, and of its weight as either of the two layouts needs it."""
    return grad @ weight, grad.T @ x, x.T @ grad, x.T.contiguous() @ grad


def linear_operands(kept, inputs=133, outputs=203):
    grad, x, weight = map(whole_numbers, [(ROWS, outputs), (ROWS, inputs), (outputs, inputs)])
    return grad * kept[:, None], x, weight


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("sizes", [(133, 203), (640, 64)])
def test_products(kept, sizes):
    assert_like_eager(gradients, *linear_operands(KEPT[kept], *sizes), rtol=0, atol=0)
    assert calls("skipping_matmul")


@pytest.mark.parametrize("value", [2.0, torch.nan])
def test_a_row_with_one_number_is_kept(value):
    grad, x, weight = linear_operands(KEPT["none"])
    for row, column in enumerate([0, 1, 7, 8, 101, 199, 200, 202]):
        grad[37 * row, column] = value
    assert_like_eager(gradients, grad, x, weight, rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_zero_times_what_is_not_finite_is_nan(value):
    grad, x, weight = linear_operands(KEPT["firsts"])
    x[1, 5] = x[-1, -1] = weight[-1, 3] = value
    assert all(result.isnan().any() for result in gradients(grad, x, weight))
    assert_like_eager(gradients, grad, x, weight, rtol=0, atol=0)


def attention_operands(lengths):
    q, grad = torch.randn(2, len(lengths), 4, 130, 12)
    k, v = torch.randn(2, len(lengths), 2, 150, 12)
    return q, k, v, grad * (torch.arange(130) < torch.tensor(lengths)[:, None])[:, None, :, None]


@pytest.mark.parametrize("lengths", [(1, 1), (0, 0), (40, 97), (130, 3, 64)])
@pytest.mark.parametrize("mask", [None, "causal", (1, 150), (130, 150), (4, 130, 150)])
def test_attention(lengths, mask):
    added = torch.randn(mask) if isinstance(mask, tuple) else None
    operands = *attention_operands(lengths), added, mask == "causal"
    assert_like_eager(attended, *operands, rtol=1e-4, atol=1e-5)
    assert calls("skipping_attention_backward")


def test_a_late_query_of_one_head_is_kept():
    q, k, v, grad = attention_operands((1, 1))
    grad[1, 3, 90, 11] = 1
    assert_like_eager(attended, q, k, v, grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("operand", [0, 1, 2, 4])
def test_nan_among_the_unused_queries_spreads_as_in_eager(operand):
    operands = *attention_operands((5, 5)), torch.zeros(2, 1, 130, 150)
    operands[operand][0, 0, 100, 0] = torch.nan
    assert_like_eager(attended, *operands, rtol=1e-4, atol=1e-5)


def test_an_encoder_on_a_padded_batch():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True)
    is_padding = torch.arange(128) >= torch.tensor([[20], [128], [45], [70]])

    def step(weights, x, is_padding):
        weights = {name: weight.requires_grad_() for name, weight in weights.items()}
        y = torch.func.functional_call(layer, weights, x, {"src_key_padding_mask": is_padding})
        loss = (y * x).masked_fill(is_padding[..., None], 0).mean()
        return torch.autograd.grad(loss, list(weights.values()))

    assert_like_eager(step, layer.state_dict(), torch.randn(4, 128, 64), is_padding)
