"""Dropout's masks, and attention with dropout as one operator. On a GPU, that is cuDNN's."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin as xla
from torch_xlaplugin.debug import metrics


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_elements_are_dropped_independently(p):
    ones = torch.ones(512, 512).to(XLA)
    first, second = (F.dropout(ones, p).cpu() for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - p)]))
    a, b = (((y == 0).double() - p) / (p * (1 - p)) ** 0.5 for y in (first, second))
    neighbours = [a.roll(shift, dim) for shift in (1, 2, 32, 255) for dim in (0, 1)]
    # Each has mean 0 and deviation 1 / 512 if the elements are independent.
    assert all(abs((a * other).mean()) < 5 / 512 for other in (1, b, *neighbours))
    assert all(0.85 < a.mean(dim).std() * 512**0.5 < 1.15 for dim in (0, 1))


def test_the_ends_of_the_range_keep_all_or_nothing():
    ones = torch.ones(4096).to(XLA)
    for p in (0.0, 1.0):
        y, kept = torch.native_dropout(ones, p, True)
        assert y.eq(1 - p).all() and kept.eq(not p).all()


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, **options)


def cut_in_between(*operands, **options):
    y = attend(*operands, **options)
    xla.sync()
    return y


def recomputed(*operands, **options):
    return checkpoint(attend, *operands, use_reentrant=False, **options)


def compiled(*operands, **options):
    return torch.compile(attend, backend="openxla")(*operands, **options)


@pytest.mark.parametrize(
    ("how", "causal", "masked"),
    [
        (attend, False, True),
        (cut_in_between, True, False),
        (recomputed, False, False),
        (compiled, True, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Dropout mask")
def test_backward_has_the_mask_of_forward(as_on_an_accelerator, how, causal, masked):
    q, k, v, grad = torch.randn(4, 2, 3, 15, 16).half()
    mask = torch.randn(2, 1, 15, 15).half() if masked else None
    options = {"attn_mask": mask.to(XLA) if masked else None, "is_causal": causal}
    leaves = [x.to(XLA).requires_grad_() for x in (q, k, v)]
    # With equal weights, and values that are the identity, the result is the mask.
    flat, eye = torch.zeros_like(q), torch.eye(15, 16).half().expand_as(v).contiguous()
    probe = [x.to(XLA).requires_grad_() for x in (flat, flat, eye)]
    torch.manual_seed(1)
    kept, later = (how(*probe, **options).cpu()[..., :15] != 0 for _ in range(2))
    assert not torch.equal(kept, later) and not torch.equal(kept[0], kept[1])
    assert 0.65 < kept.tril().sum() / torch.ones_like(kept).tril().sum() < 0.85
    torch.manual_seed(1)
    y = how(*leaves, **options)
    actual = [y, *torch.autograd.grad(y, leaves, grad.to(XLA))]
    assert how is compiled or "xla::_softmax" not in metrics.counter_names()

    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    additive = mask.float() if masked else None
    y, _ = torch._scaled_dot_product_attention_math(*leaves, additive, 0.25, causal, kept)
    expected = [y, *torch.autograd.grad(y, leaves, grad.float())]
    assert_close([x.float() for x in actual], expected, rtol=4e-3, atol=4e-3)


def test_attention_without_dropout_draws_nothing():
    x, before = torch.randn(1, 2, 8, 8).to(XLA), torch.xla.get_rng_state()
    F.scaled_dot_product_attention(x, x, x)
    assert torch.equal(torch.xla.get_rng_state(), before)
