"""What we build around cuDNN's attention gives the right values, if its kernels do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from torch_xlaplugin._lowering.ops.attention import Attention
from torch_xlaplugin._lowering.ops.random import survivors
from torch_xlaplugin._lowering.platforms.cuda import attention, cudnn


def _mask(kind, queries, keys, dtype):
    if kind == "none":
        return None
    if kind == "slopes":
        return torch.randn(1, 4, queries, keys).to(dtype)
    if kind == "padding":
        return torch.zeros(2, 1, 1, keys, dtype=dtype).index_fill(3, torch.tensor(1), -torch.inf)
    lowest = {"blind": -torch.inf, "lowest": torch.finfo(dtype).min}[kind]
    hidden = torch.rand(2, 1, queries, keys) < 0.3
    hidden[:, :, 2] = True
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, lowest)


@pytest.mark.filterwarnings("ignore:Dropout mask")
@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize(
    ("kind", "causal", "queries", "keys", "dtype"),
    [
        ("none", False, 6, 9, torch.float16),
        ("none", True, 7, 7, torch.bfloat16),
        ("padding", False, 5, 8, torch.float16),
        ("slopes", False, 6, 6, torch.bfloat16),
        ("blind", False, 7, 9, torch.float16),
        ("blind", False, 6, 8, torch.bfloat16),
        ("lowest", False, 6, 7, torch.float16),
        ("lowest", False, 6, 7, torch.bfloat16),
    ],
)
def test_values_and_gradients_are_eagers(dropout, kind, causal, queries, keys, dtype):
    q, grad = torch.randn(2, 2, 4, queries, 12).to(dtype)
    k, v = torch.randn(2, 2, 2, keys, 12).to(dtype)
    mask = _mask(kind, queries, keys, dtype)
    if kind == "lowest":
        grad[:, :, 2] = 0  # As for a padded token. Eager's own kernels disagree on such a row.

    def array(x):
        return jnp.asarray(x.float().numpy(), str(dtype).removeprefix("torch."))

    @jax.jit
    def both_ways(grad, q, k, v, *mask):
        how, seed = Attention(causal, 0.3, dropout, jax.lax.Precision.HIGHEST), jnp.int64(7)
        y, logs = attention._forward(cudnn.STAND_IN, q, k, v, seed, *mask, how=how)
        kept = survivors(seed, dropout, (2, 4, queries, keys))
        operands = grad, q, k, v, y, logs, seed, *mask
        return kept, y, *attention._backward(cudnn.STAND_IN, *operands, how=how)

    with jax.enable_x64(True):
        found = both_ways(*(array(x) for x in (grad, q, k, v, mask) if x is not None))
    kept, *actual = (torch.tensor(np.asarray(x, np.float32)) for x in found)

    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    y, _ = torch._scaled_dot_product_attention_math(
        *leaves,
        None if mask is None else mask.float(),
        is_causal=causal,
        scale=0.3,
        enable_gqa=True,
        **({"dropout_p": dropout, "dropout_mask": kept.bool()} if dropout else {}),
    )
    expected = [y, *torch.autograd.grad(y, leaves, grad.float())]
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
