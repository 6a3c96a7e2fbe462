"""flex_attention, jagged batches, and torch.func over attention and recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, assert_like_eager, every_mode, to
from torch import func, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_xlaplugin.debug import metrics


def with_gradients(function, *tensors):
    y = function(*(tensor.requires_grad_() for tensor in tensors))
    return y, torch.autograd.grad(y.sin().sum(), tensors)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_with_a_score_function_and_a_block_mask(compiled):
    torch.compiler.reset()
    attend = torch.compile(flex_attention) if compiled else flex_attention
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 20, 20, device=XLA)
    distance = torch.arange(20)[:, None] - torch.arange(20)

    def ours(q, k, v, slopes):
        return attend(q, k, v, lambda score, b, h, i, j: score - slopes[h] * (i - j), blocks)

    def plain(q, k, v, slopes):
        mask = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, mask)

    tensors = *(torch.randn(2, 2, 20, 16) for _ in range(3)), torch.rand(2)
    actual = with_gradients(ours, *to(XLA, tensors))
    assert_close(actual, with_gradients(plain, *tensors), rtol=1e-4, atol=1e-4)
    assert metrics.executed_fallback_ops() == []


@every_mode
@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_a_jagged_batch(causal):
    lengths = [3, 7, 1]

    def attend(x, w):
        heads = [F.linear(x, part).unflatten(-1, (2, 4)).transpose(-3, -2) for part in w]
        return (
            F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(-3, -2).flatten(-2)
        )

    def jagged(x, w):
        return attend(
            torch.nested.as_nested_tensor(list(x.split(lengths)), layout=torch.jagged), w
        ).values()

    def one_by_one(x, w):
        return torch.cat([attend(part, w) for part in x.split(lengths)])

    tensors = torch.randn(11, 8).double(), torch.randn(3, 8, 8).double()
    assert_close(with_gradients(jagged, *to(XLA, tensors)), with_gradients(one_by_one, *tensors))
    assert metrics.executed_fallback_ops() == []


def test_reductions_over_a_jagged_dimension():
    def program(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=4)
        return x.sum(1), x.softmax(1).values(), x.to_padded_tensor(-1)

    assert_like_eager(program, torch.randn(6, 3), torch.tensor([0, 4, 4, 6]))


@every_mode
def test_transforms_of_attention():
    def attend(x):
        return F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True)

    def program(x):
        with nn.attention.sdpa_kernel(
            [nn.attention.SDPBackend.MATH, nn.attention.SDPBackend.OVERRIDEABLE]
        ):
            return func.vmap(func.grad(lambda x: attend(x).square().sum()))(x), func.jvp(
                attend, (x[0],), (x[1],)
            )

    assert_like_eager(program, torch.randn(3, 1, 2, 5, 4, dtype=torch.float64))


@every_mode
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.GRU])
def test_forward_mode_through_recurrent_layers(kind):
    layer = kind(3, 4).double()

    def program(state, x, tangent):
        return func.jvp(lambda x: func.functional_call(layer, state, x), (x,), (tangent,))

    assert_like_eager(program, layer.state_dict(), *torch.randn(2, 2, 3, dtype=torch.float64))
