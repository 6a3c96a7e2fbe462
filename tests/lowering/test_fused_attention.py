"""Attention with dropout or a learnt mask is one operator, which acts as eager's decomposition."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, calls, every_mode

import torch_xlaplugin as xla
from torch_xlaplugin.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore:Dropout mask")


def fused(q, k, v, mask=None, *, p, causal=False):
    torch.manual_seed(1)
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=True)


def decomposed(q, k, v, mask=None, *, p, causal=False):
    """Eager's, with the mask that the device's own dropout draws from the same seed."""
    torch.manual_seed(1)
    kept = F.dropout(torch.ones(*q.shape[:3], k.shape[2]).to(XLA), p).cpu() != 0
    options = {"dropout_mask": kept if p else None, "enable_gqa": True}
    return torch._scaled_dot_product_attention_math(q, k, v, mask, p, causal, **options)[0]


def operands(queries, keys, mask=None, key_heads=2, batch=3):
    """The last is the result's gradient."""
    q, grad = torch.randn(2, batch, queries, 4, 10).transpose(2, 3)
    k, v = torch.randn(2, batch, key_heads, keys, 10)
    return q, k, v, *([] if mask is None else [torch.randn(mask)]), grad


def with_gradients(attend, *tensors, learnt=4, **options):
    *given, grad = (x.detach() for x in tensors)
    leaves = [x.requires_grad_() for x in given[:learnt]]
    y = attend(*given, **options)
    return y, *torch.autograd.grad(y, leaves, grad)


def assert_as_decomposed(tensors, tolerance=1e-5, run=with_gradients, **options):
    found = run(fused, *(x.to(XLA) for x in tensors), **options)
    assert "xla::native_dropout" not in metrics.counter_names()
    expected = run(decomposed, *(x.double() for x in tensors), **options)
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype == tensors[0].dtype
        bound = tolerance * max(wanted.abs().max().item(), 1)
        assert_close(actual.cpu().double(), wanted, rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((53, 37), {"p": 0.3}),
        ((53, 61, None, 1, 1), {"p": 0.3, "causal": True}),
        ((3, 1100, (3, 1, 1, 1100)), {"p": 0.5, "learnt": 3}),
        ((50, 19, (4, 50, 19), 4, 1), {"p": 0.1}),
        ((17, 33, (3, 1, 1, 33)), {"p": 0}),
        ((5, 7, (5, 7)), {"p": 0.2}),
        ((20, 21, (20, 1)), {"p": 0}),
    ],
)
def test_values_and_gradients(execution, sizes, options):
    assert_as_decomposed(operands(*sizes), **options)


@pytest.mark.cpu
def test_a_program_calls_our_kernel_in_both_passes():
    tensors = (x.to(XLA) for x in operands(31, 29, (4, 31, 29)))
    _held = with_gradients(fused, *tensors, p=0.3)
    xla.sync()
    assert calls("short_attention") and calls("skipping_attention_backward")


def test_bfloat16(execution):
    assert_as_decomposed([x.bfloat16() for x in operands(24, 20, (4, 24, 20))], 1e-2, p=0.2)


def test_the_last_queries_may_have_no_gradient():
    *given, grad = operands(40, 23)
    grad[:, :, 3:] = 0
    assert_as_decomposed([*given, grad], p=0.4)


@pytest.mark.parametrize("length", [6, 22])
@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -torch.inf])
def test_a_query_whose_keys_are_all_hidden(execution, length, hidden):
    tensors = operands(length, length, (length, length))
    tensors[3][2] = hidden
    assert_as_decomposed(tensors, p=0.25, learnt=3)


def with_a_penalty(attend, *tensors, **options):
    *leaves, grad = (x.detach().requires_grad_() for x in tensors)
    first = torch.autograd.grad(attend(*leaves, **options).sin(), leaves, grad, create_graph=True)
    return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), [*leaves, grad])


@pytest.mark.parametrize(
    ("mask", "options"),
    [(None, {"p": 0.3, "causal": True}), ((4, 1, 21), {"p": 0.3}), (None, {"p": 0})],
)
def test_second_derivatives(execution, mask, options):
    assert_as_decomposed(operands(18, 21, mask), 1e-4, with_a_penalty, **options)


def test_a_batch_of_gradients():
    def run(attend, q, k, v, mask, grad):
        leaves = [x.requires_grad_() for x in (q, k, v, mask)]
        grads = torch.stack([grad, grad.flip(2)])
        return torch.autograd.grad(attend(*leaves, p=0.2), leaves, grads, is_grads_batched=True)

    assert_as_decomposed(operands(6, 7, (6, 7)), run=run)


@every_mode
def test_the_result_is_contiguous_and_may_be_overwritten():
    def program(q, k, v, mask, grad):
        y = fused(q, k, v, mask.requires_grad_(), p=0)
        return torch.autograd.grad(y.view(12, -1).relu_().sum(), mask)

    assert_like_eager(program, *operands(6, 7, (6, 7)))


def test_a_bucket_gives_the_same():
    for length in (19, 26, 23):
        metrics.clear_counters()
        tensors = operands(length, length + 2, (4, length, length + 2))
        found = with_gradients(fused, *(x.to(XLA) for x in tensors), p=0.3)
        xla.sync()
        is_padded = metrics.counter_value("PaddedRun")
        assert_close(found, with_gradients(decomposed, *tensors, p=0.3), rtol=1e-4, atol=1e-4)
    assert is_padded


def test_torch_compile():
    def compiled(*tensors, p):
        torch.manual_seed(1)
        attend = torch.compile(F.scaled_dot_product_attention, backend="openxla")
        return attend(*tensors, p, enable_gqa=True)

    tensors = operands(16, 25, (4, 16, 25))
    found = with_gradients(compiled, *(x.to(XLA) for x in tensors), p=0)
    assert_close(found, with_gradients(decomposed, *tensors, p=0), rtol=1e-4, atol=1e-4)
