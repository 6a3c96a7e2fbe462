"""Attention over many scores is computed tile by tile. Here the tiles are made tiny."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, attended, latest_program, to
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from torch_xlaplugin._lowering import tiled_attention as tiled
from torch_xlaplugin.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture(autouse=True)
def _tiny_tiles(monkeypatch):
    """A call is traced once, so these tests use lengths that no others do."""
    monkeypatch.setenv("XLA_DISABLE_LOWERINGS", "aten_attention, cudnn_attention")
    for name, value in {"MAX_SCORES_AT_ONCE": 0, "TILE_SCORES": 0, "MIN_SIDE": 16}.items():
        monkeypatch.setattr(tiled, name, value)


def mask_of(kind, queries, keys):
    if kind == "padding":
        return (torch.arange(keys) < torch.tensor([[9], [20]])).view(2, 1, 1, keys)
    if kind == "window":  # Its last queries see no key.
        return (torch.arange(queries)[:, None] - 2 * torch.arange(keys)).abs().add(1) < 6
    return torch.randn(4, queries, keys) if kind == "slopes" else None


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "key_heads", "dtype"),
    [
        ("none", 43, 59, 4, torch.float32),
        ("causal", 48, 48, 2, torch.float32),
        ("causal", 37, 53, 1, torch.bfloat16),
        ("padding", 11, 53, 4, torch.float32),
        ("window", 83, 35, 2, torch.float64),
        ("slopes", 41, 13, 2, torch.float32),
    ],
)
def test_values_and_gradients_are_eagers(kind, queries, keys, key_heads, dtype):
    q, grad = torch.randn(2, 2, 4, queries, 10).to(dtype)
    k, v = torch.randn(2, 2, key_heads, keys, 10).to(dtype)
    operands = q, k, v, grad, mask_of(kind, queries, keys)
    found = [x.cpu().double() for x in attended(*to(XLA, operands), causal=kind == "causal")]
    assert latest_program().count("stablehlo.while") == 2
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in operands]
    tolerance = 16 * torch.finfo(dtype).eps / (4 if dtype.itemsize == 2 else 1)
    expected = attended(*wide, causal=kind == "causal")
    assert_close(found, list(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["causal", "padding"])
def test_hidden_tiles_are_never_read(kind):
    q, grad = torch.randn(2, 2, 4, 19, 10)
    k, v = torch.randn(2, 2, 4, 64, 10)
    mask, causal = mask_of(kind, 19, 64), kind == "causal"
    expected = attended(q, k, v, grad, mask, causal)
    spoiled = v.detach().index_fill(2, torch.arange(32, 64), torch.nan)
    assert_close(attended(*to(XLA, (q, k, spoiled, grad, mask)), causal), expected)


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_dropout_drops_the_same_weights_in_both_passes():
    """With the identity for values, the result is the weights themselves."""
    q, k, grad = torch.randn(3, 2, 2, 45, 45).half()
    leaves = [x.to(XLA).requires_grad_() for x in (q, k, torch.eye(45).half().repeat(2, 2, 1, 1))]
    y = F.scaled_dot_product_attention(*leaves, dropout_p=0.25)
    kept = y.detach().cpu() != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[..., :16, :16], kept[..., 16:32, 16:32])
    wide = [x.detach().cpu().float().requires_grad_() for x in leaves]
    expected = ((wide[0] @ wide[1].mT / 45**0.5).softmax(-1) * kept / 0.75) @ wide[2]
    found = [x.float() for x in (y, *torch.autograd.grad(y, leaves, grad.to(XLA)))]
    wanted = [expected, *torch.autograd.grad(expected, wide, grad.float())]
    assert_close(found, wanted, rtol=1e-2, atol=4e-3)


@pytest.mark.parametrize(("length", "is_fused"), [(8192, False), (8200, True)])
def test_dropout_in_float64_is_fused_once_the_scores_are_many(length, is_fused):
    x = torch.zeros(1, 1, length, 8, dtype=torch.float64, device=XLA, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
    assert ("xla::native_dropout" not in metrics.counter_names()) == is_fused


def with_gradients(function, *tensors):
    y, logs = function(*(tensor.requires_grad_() for tensor in tensors))
    return y, logs, torch.autograd.grad(y.sin().sum() + logs.cos().sum(), tensors)


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_with_learnt_and_fixed_tensors(compiled):
    torch.compiler.reset()
    attend = torch.compile(flex_attention) if compiled else flex_attention
    texts = torch.arange(46) // 17
    on_device = texts.to(XLA)

    def shows(b, h, i, j):
        return (i >= j) & (on_device[i] == on_device[j])

    blocks = create_block_mask(shows, None, None, 46, 46, device=XLA, BLOCK_SIZE=8)

    def ours(q, k, v, slopes):
        def changed(score, b, h, i, j):
            return 3 * score.tanh() - slopes[h] * (i - j)

        y, aux = attend(q, k, v, changed, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return y, aux.lse

    def plain(q, k, v, slopes):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        distance = torch.arange(46)[:, None] - torch.arange(46)
        scores = 3 * (q @ k.mT / 4).tanh() - slopes[:, None, None] * distance
        scores = scores.masked_fill((distance < 0) | (texts[:, None] != texts), -torch.inf)
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    shapes = (2, 4, 46, 16), (2, 2, 46, 16), (2, 2, 46, 32)
    tensors = *map(torch.randn, shapes), torch.rand(4)
    actual = with_gradients(ours, *to(XLA, tensors))
    assert_close(actual, with_gradients(plain, *tensors), rtol=1e-4, atol=1e-4)
    assert latest_program().count("stablehlo.while") == 2
    assert metrics.executed_fallback_ops() == []


def test_flex_attention_reads_only_the_listed_blocks():
    q, k, v = torch.randn(3, 1, 2, 48, 16)
    counts, indices = torch.tensor([[[1, 0, 2]]]), torch.tensor([[[[2, 0, 1]] * 3]])
    blocks = BlockMask.from_kv_blocks(*to(XLA, (counts.int(), indices.int())), BLOCK_SIZE=16)
    listed = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 1]]).kron(torch.ones(16, 16)).bool()
    expected = F.scaled_dot_product_attention(q, k, v, listed)
    v[:, :, 16:32] = torch.nan
    assert_close(flex_attention(*to(XLA, (q, k, v)), block_mask=blocks), expected)


def test_a_bad_index_in_a_score_function_raises():
    x, table = to(XLA, (torch.randn(1, 1, 38, 16), torch.randn(30)))
    with pytest.raises(IndexError):
        flex_attention(x, x, x, lambda score, b, h, i, j: score + table[j]).cpu()
