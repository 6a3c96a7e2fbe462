"""The CPU's own kernel for attention over few keys. Any processor can run it."""

import pytest
import torch
from support import XLA, assert_close, assert_like_eager, attended, calls, to

from torch_xlaplugin._base import processor

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def _chosen(monkeypatch):
    monkeypatch.setattr(processor, "stops_at_avx2", lambda: True)


def operands(batch=2, heads=4, key_heads=4, queries=130, keys=130, features=32):
    q, grad = torch.randn(2, batch, heads, queries, features)
    return q, *torch.randn(2, batch, key_heads, keys, features), grad


def assert_as_exact_as_eager(tensors, **options):
    actual = to("cpu", attended(*to(XLA, tensors), **options))
    assert calls("short_attention") == calls("short_attention_backward") == 1
    eager = attended(*to("cpu", tensors), **options)
    exact = attended(*(x.double() for x in tensors), **options)
    for ours, theirs, truth in zip(actual, eager, exact, strict=True):
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm()


@pytest.mark.parametrize(
    ("sizes", "causal"),
    [
        ((2, 4, 4, 128, 128, 64), False),
        ((3, 6, 2, 137, 137, 48), True),
        ((1, 3, 3, 216, 216, 16), True),
        ((1, 4, 1, 257, 257, 32), True),
        ((2, 5, 5, 23, 1001, 16), False),
        ((70, 2, 1, 1000, 1, 16), False),
        ((65, 8, 8, 17, 17, 128), True),
    ],
)
def test_shapes(sizes, causal):
    assert_as_exact_as_eager(operands(*sizes), causal=causal)


@pytest.mark.parametrize("scale", [1e-3, 12.0])
def test_flat_and_sharp_scores(scale):
    assert_as_exact_as_eager(operands(), causal=True, scale=scale)


@pytest.mark.parametrize("causal", [False, True])
def test_queries_with_no_gradient(causal):
    q, k, v, grad = operands()
    grad[0, :, 1:], grad[1, :, 3:127], grad[1, 2, 70, 31] = 0, 0, 1
    assert_as_exact_as_eager((q, k, v, grad), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("used", [5, 130])
def test_what_is_not_finite_lands_where_eagers_does(operand, value, causal, used):
    tensors = operands()
    tensors[3][:, :, used:] = 0
    tensors[operand][0, 1, 100, 2] = value
    assert_like_eager(attended, *tensors, None, causal, rtol=1e-4, atol=1e-5)


def test_a_negative_scale_is_left_to_eagers_kernel():
    assert_like_eager(attended, *operands(), None, True, -0.3)
    assert not calls("short_attention")


def test_bfloat16_is_computed_in_float32():
    tensors = [x.bfloat16() for x in operands()]
    y, *_ = attended(*to(XLA, tensors), causal=True)
    assert_close(y, attended(*(x.float() for x in tensors), causal=True)[0].bfloat16())
    assert calls("short_attention")
