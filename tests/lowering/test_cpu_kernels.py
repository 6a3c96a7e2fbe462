"""Operators large enough to take their platform's own form, which op_db's samples never are."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, latest_program, to
from torch.utils._pytree import tree_leaves

import torch_xlaplugin
from torch_xlaplugin._base import processor, threads
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.amp import GradScaler, syncfree


def with_gradients(function):
    def run(*tensors):
        leaves = [t.requires_grad_() for t in tensors if t.is_floating_point()]
        result = function(*tensors)
        weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
        return result, torch.autograd.grad(result, leaves, weights)

    return run


def doubles(*shapes):
    """float64 leaves no room for a wrong term to hide in rounding."""
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (torch.mm, (301, 130), (130, 131)),
        (torch.mm, (67, 260), (260, 303)),
        (lambda a, b: a.t() @ b.t(), (130, 301), (131, 130)),
        (lambda a, b: a[:, ::2] @ b[1:], (301, 260), (131, 131)),
        (torch.mm, (1, 1030), (1030, 600)),
        (torch.bmm, (5, 90, 100), (5, 100, 110)),
        (lambda a, b: torch.bmm(a, b.mT), (1, 200, 140), (1, 210, 140)),
    ],
)
def test_products(function, left, right):
    assert_like_eager(with_gradients(function), *doubles(left, right))


@pytest.mark.parametrize(
    ("function", "x", "weight", "options"),
    [
        (F.conv2d, (5, 3, 12, 11), (4, 3, 3, 2), {"stride": (2, 1), "padding": 1}),
        (F.conv2d, (1, 5, 12, 11), (7, 5, 3, 3), {"dilation": 2}),
        (F.conv2d, (3, 6, 9, 9), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        (F.conv2d, (2, 5, 4, 3), (40, 5, 3, 3), {"padding": 1}),
        (F.conv2d, (3, 5, 6, 7), (40, 5, 3, 2), {"stride": 2, "padding": (2, 0), "dilation": 2}),
        (F.conv2d, (3, 5, 4, 4), (40, 5, 1, 1), {"stride": 2}),
        (
            F.conv2d,
            (3, 4, 11, 37),
            (8, 1, 5, 2),
            {"groups": 4, "stride": (2, 3), "padding": (3, 1)},
        ),
        (F.conv2d, (1, 3, 9, 8), (3, 1, 3, 3), {"groups": 3, "stride": 2, "dilation": (3, 2)}),
        (F.conv2d, (2, 2, 7, 7), (2, 1, 1, 1), {"groups": 2, "stride": 4, "padding": 5}),
        (F.conv2d, (3, 1, 10, 10), (5, 1, 3, 3), {}),
        (F.conv1d, (2, 6, 70), (6, 1, 4), {"groups": 6, "padding": 3}),
        (F.conv2d, (3, 5, 9, 8), (7, 5, 1, 1), {}),
        (F.conv1d, (2, 3, 5), (20, 3, 3), {"stride": 3}),
        (F.conv3d, (1, 2, 3, 3, 3), (30, 2, 3, 3, 3), {"padding": 1}),
        (F.conv_transpose2d, (3, 4, 5, 5), (4, 3, 3, 3), {"stride": 2, "output_padding": 1}),
    ],
)
def test_convolutions(function, x, weight, options):
    convolve = with_gradients(lambda x, weight: function(x, weight, **options))
    assert_like_eager(convolve, *doubles(x, weight))
    assert_like_eager(convolve, torch.randn(x), torch.randn(weight), rtol=1e-4, atol=1e-4)


def test_an_infinite_input_reaches_only_the_taps_that_read_it():
    x = torch.ones(2, 2, 5, 5)
    x[0, 0, 1, 0] = torch.inf
    convolve = with_gradients(lambda x, weight: F.conv2d(x, weight, groups=2))
    assert_like_eager(convolve, x, torch.ones(2, 1, 3, 3))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(131, 170), (150, 170), (150,)]),
        (F.conv2d, [(4, 6, 13, 12), (5, 6, 3, 3)]),
        (F.conv2d, [(4, 7, 13, 12), (5, 7, 1, 1)]),
    ],
)
def test_a_processor_with_bfloat16_instructions_gets_that_dtype(function, shapes, monkeypatch):
    monkeypatch.setattr(processor, "has_bfloat16", lambda: True)
    tensors = [torch.randn(shape).bfloat16() for shape in shapes]
    actual = to("cpu", with_gradients(function)(*to(XLA, tensors)))
    assert re.search(r"xlaplugin_call_aten.*-> tensor<\w+xbf16>", latest_program())
    exact = with_gradients(function)(*(tensor.double() for tensor in tensors))
    eager = with_gradients(function)(*tensors)
    for ours, theirs, truth in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        # One more rounding, for a bias or a thread's share.
        allowed = (theirs - truth).abs().max() + 2**-8 * truth.abs().max()
        assert (ours - truth).abs().max() <= allowed


@pytest.mark.parametrize("length", [8, 192], ids=["short", "long"])
@pytest.mark.parametrize(
    ("batch", "kv_heads", "mask", "causal"),
    [(3, 4, None, False), (1, 4, None, True), (1, 2, "rows", False), (3, 1, "batch", False)],
)
def test_attention(length, batch, kv_heads, mask, causal):
    q, k, v = doubles((batch, 4, length, 8), *[(batch, kv_heads, length + 3, 8)] * 2)
    shape = {None: (), "rows": (length, length + 3), "batch": (batch, 1, 1, length + 3)}[mask]
    seen = torch.rand(shape) < 0.7
    if mask == "rows":
        seen[2] = False

    def attend(q, k, v, seen):
        return F.scaled_dot_product_attention(
            q, k, v, seen if mask else None, is_causal=causal, enable_gqa=True
        )

    assert_like_eager(with_gradients(attend), q, k, v, seen)


@pytest.mark.parametrize("size", [(2, 2, 0, 1), (3, 2, 1, 1), (2, 1, 1, 2), (7, 3, 2, 1)])
def test_max_pool_picks_the_places_that_eager_picks(size):
    x = torch.randn(3, 8, 20, 21).round()
    x[0, 0], x[1, 1, ::3, ::2] = -torch.inf, torch.nan
    assert_like_eager(lambda x: F.max_pool2d(x, *size, return_indices=True), x)
    assert_like_eager(with_gradients(lambda x: F.max_pool2d(x, *size, ceil_mode=True)), x.double())


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    def normalise(x, weight, bias):
        mean, variance = torch.zeros_like(bias), torch.ones_like(bias)
        return F.batch_norm(x + 3, mean, variance, weight, bias, training)

    assert_like_eager(with_gradients(normalise), *doubles((5, 16, 21, 21), 16, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32(dtype):
    a, b = torch.rand(64, 4096).to(dtype), torch.rand(4096, 64).to(dtype)
    assert_close(a.to(XLA) @ b.to(XLA), (a.double() @ b.double()).to(dtype))


def test_portable_programs_call_no_aten_kernel():
    x = torch.ones(200, 200, device=XLA)
    assert "xlaplugin" not in torch_xlaplugin.core.xla_model.get_stablehlo([x @ x])


def test_more_cores_than_the_batch_share_out_the_channels(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 64)
    assert_like_eager(with_gradients(F.conv2d), *doubles((3, 5, 13, 13), (7, 5, 2, 2)))


@pytest.mark.parametrize("shape", [(3, 50, 1000), (40, 1001, 5), (2, 1, 9000)])
def test_sums_of_columns(shape):
    assert_like_eager(lambda x: (x.sum((0, 1)), (x * x).mean(0)), *doubles(shape))


@pytest.mark.parametrize("affine", [False, True])
def test_layer_norm(affine):
    norm = with_gradients(lambda x, *rest: F.layer_norm(x.transpose(0, 1), (9, 31), *rest))
    assert_like_eager(norm, *doubles((7, 71, 9, 31), *[(9, 31)] * 2 * affine))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "inner", "columns"), [(2, 67, 63), (33, 5, 131), (127, 129, 3)])
def test_small_products(rows, inner, columns, dtype):
    x, weight = (torch.randint(-2, 3, (n, inner)).to(dtype) for n in (rows, columns))
    x[0, 0], weight[1, -1] = torch.inf, torch.nan
    assert_like_eager(lambda x, w: (x @ w.T, w @ x.T.contiguous()), x, weight, rtol=0, atol=0)


def test_a_long_chain_is_not_computed_anew_for_each_reader():
    def chain(length):
        state, weight = torch.linspace(-1, 1, 64).view(8, 8), torch.eye(8).flip(0) / 8

        def run(state, weight):
            for _ in range(length):
                state = state * 0.5 + state @ weight
            return state

        assert_like_eager(run, state, weight, rtol=0, atol=0)
        *_, program = executor.programs.entries.values()
        return program.compiled.result().as_text().count(" multiply(")

    assert chain(60) <= 4 * chain(20)


def test_a_scalers_verdict_is_not_worked_out_again_in_each_parameters_kernel():
    params = [torch.ones(size).to(XLA).requires_grad_() for size in range(2, 32)]
    optimizer, scaler = syncfree.AdamW(params), GradScaler()
    for param in params:
        param.grad = torch.ones(param.shape).to(XLA)
    scaler.scale(torch.ones(()).to(XLA))
    scaler.step(optimizer)
    torch_xlaplugin.sync()
    text = next(reversed(executor.programs.entries.values())).compiled.result().as_text()
    operands = re.findall(r"= f32\[\d+\]\S* fusion\((.*?)\), kind", text)
    assert 0 < max(each.count("%") for each in operands) < 20
