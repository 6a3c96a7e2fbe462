"""What we build around cuDNN's attention gives the right values, if its kernels do.

A few lines stand in for each kernel, with the meaning and the limits that JAX gives it.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from torch_xlaplugin._lowering.ops import _cudnn_attention
from torch_xlaplugin._lowering.ops.random import survivors

cudnn = _cudnn_attention.cudnn


def _weights(q, k, bias, logs, *, scale, variadic_args, mask_type, dropout_rate, **_):
    assert q.shape[3] % 8 == 0 and not dropout_rate
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) * scale
    if variadic_args[0]:
        assert bias.shape[2:] == scores.shape[2:] and bias.dtype == q.dtype
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        scores += jnp.where(jnp.isfinite(bias), bias, jnp.nan)
    if mask_type == cudnn.MaskType.CAUSAL:
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
    if logs is None:
        return jax.nn.softmax(scores), jax.nn.logsumexp(scores, -1)
    return jnp.exp(scores - logs[..., None]), logs


def _forward(q, k, v, bias, *absent, **settings):
    weights, logs = _weights(q, k, bias, None, **settings)
    v = jnp.repeat(v, q.shape[2] // v.shape[2], 2)
    return jnp.einsum("bhts,bshd->bthd", weights, v).astype(q.dtype), logs


def _backward(q, k, v, bias, *rest, **settings):
    logs, y, grad = (x.astype(jnp.float32) for x in rest[6:])
    weights, groups = _weights(q, k, bias, logs, **settings)[0], q.shape[2] // k.shape[2]
    of_weights = jnp.einsum("bthd,bshd->bhts", grad, jnp.repeat(v, groups, 2))
    mean = jnp.einsum("bthd,bthd->bht", grad, y)[..., None]
    of_scores = weights * (of_weights - mean) * settings["scale"]
    of_query = jnp.einsum("bhts,bshd->bthd", of_scores, jnp.repeat(k, groups, 2))
    of_key, of_value = (
        jnp.einsum("bhts,bthd->bshd", left, right).reshape(*k.shape[:3], groups, -1).sum(3)
        for left, right in ((of_scores, q), (weights, grad))
    )
    return [gradient.astype(q.dtype) for gradient in (of_query, of_key, of_value)]


def _mask(kind, queries, keys, dtype):
    if kind == "none":
        return None
    if kind == "slopes":
        return torch.randn(4, queries, keys).to(dtype)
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
def test_values_and_gradients_are_eagers(monkeypatch, dropout, kind, causal, queries, keys, dtype):
    for name, kernel in (("fwd", _forward), ("bwd", _backward)):
        stand_in = types.SimpleNamespace(bind=kernel)
        monkeypatch.setattr(cudnn, f"_dot_product_attention_{name}_p", stand_in)
    q, grad = torch.randn(2, 2, 4, queries, 12).to(dtype)
    k, v = torch.randn(2, 2, 2, keys, 12).to(dtype)
    mask = _mask(kind, queries, keys, dtype)
    if kind == "lowest":
        grad[:, :, 2] = 0  # As for a padded token. Eager's own kernels disagree on such a row.

    def array(x):
        return jnp.asarray(x.float().numpy(), str(dtype).removeprefix("torch."))

    @jax.jit
    def both_ways(grad, q, k, v, *mask):
        fused, seed = _cudnn_attention.Fused(causal, 0.3, dropout), jnp.int64(7)
        y, logs = fused.forward(q, k, v, seed, *mask)
        kept = survivors(seed, dropout, (2, 4, queries, keys))
        return kept, y, *fused.backward(grad, q, k, v, y, logs, seed, *mask)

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
