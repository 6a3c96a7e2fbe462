"""Denormals, huge scores, and integers past int64."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, to


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_denormals_as_operands_results_and_constants(dtype):
    tiny = torch.finfo(dtype).tiny

    def compute(x, y):
        of_denormals = x + x, x * 4, x / x.flip(0), x > 0, x.log(), x.sqrt(), x.rsqrt(), x.sum()
        return *of_denormals, y.exp().log(), (x * 0 + tiny / 8).log(), y.clamp(min=tiny / 4).log()

    x = torch.tensor([tiny / 8, tiny / 2, tiny * 2], dtype=dtype)
    y = torch.tensor([math.log(tiny) - 2, math.log(tiny) + 0.1, -1], dtype=dtype)
    assert_like_eager(compute, x, y, rtol=max(1e-5, torch.finfo(dtype).eps), atol=0)


def test_special_functions_at_denormals():
    assert_like_eager(
        lambda x: x.erfc().log(), torch.tensor([9.0, 9.45, 11, math.inf]), rtol=1e-5, atol=0
    )
    assert_like_eager(torch.lgamma, torch.tensor([1e-39, -1e-39, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exponentials_of_a_nan_that_the_compiler_can_see(dtype):
    functions = torch.exp, torch.expm1, torch.sigmoid, torch.sinh, torch.cosh, torch.erfc, F.silu

    def compute(x, rows):
        arguments = x.masked_fill(rows > 0, math.nan), x + torch.full_like(x, math.nan)
        return [f(y) for f in functions for y in (*arguments, x.minimum(rows.log()))]

    assert_like_eager(compute, torch.rand(7, 41).to(dtype), torch.arange(-3, 4).to(dtype)[:, None])


def test_every_thread_of_every_run_keeps_denormals():
    """It holds only while XLA runs our call before all other work."""
    tensors = to(XLA, [torch.full((n,), 1e-40) for n in (*range(1, 60), 1 << 20, 1 << 21)])
    for _ in range(20):
        least = torch.stack([(x * 2).min() for x in tensors])
        assert least.cpu().min() > 0


@pytest.mark.cpu
def test_set_flush_denormal_is_followed_from_its_call_on():
    x = torch.full((1 << 19,), 1e-20).to(XLA)
    before = x * x
    assert torch.set_flush_denormal(True)
    try:
        during = x * x
    finally:
        torch.set_flush_denormal(False)
    assert [y.cpu().count_nonzero() for y in (before, during, x * x)] == [len(x), 0, len(x)]


@pytest.mark.parametrize("shape", [(2, 3, 12, 40), (2, 4, 160, 48)])
def test_attention_with_huge_scores_picks_one_value(shape):
    q, k, v = torch.randn(3, *shape)
    assert_like_eager(F.scaled_dot_product_attention, q * 2e5, k * 5e4, v, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("big", [2**63, 2**64 - 1])
def test_python_integers_past_int64(big):
    def compute(x, n):
        filled = x.masked_fill(x > 2, big), torch.full_like(x, big), torch.where(x > 2, big, x)
        return n / big, x * big, big - x, x < big, x.clamp(max=big), x.add(x, alpha=big), *filled

    assert_like_eager(compute, torch.tensor([1.0, 1e19, 1e30]), torch.tensor([2**61, -(2**62)]))


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (torch.half, -math.inf, -1e9),
        (torch.int8, -128, 128),
        (torch.uint8, -1, 256),
        (torch.int32, 2.5, 3e9),
    ],
)
def test_masked_fill_refuses_a_tensor_that_overflows(dtype, good, bad):
    x, mask = torch.zeros(2, dtype=dtype), torch.tensor([True, False])
    for device in "cpu", XLA:
        with pytest.raises(RuntimeError, match="without overflow"):
            torch.masked_fill(*to(device, [x, mask, torch.tensor(bad)]))
    operands = x, mask, torch.tensor(good)
    assert_close(torch.masked_fill(*to(XLA, operands)), torch.masked_fill(*operands))
