"""The pointwise parts of LSTM and GRU cells. torch does the matmuls and calls these."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers
from torch_xlaplugin._lowering.ops._common import Maybe, summed


def _biased(gates: Array, bias: Maybe) -> Array:
    return gates if bias is None else gates + bias


@lowers(aten._thnn_fused_lstm_cell, promote="widen")
def lstm_cell(x_gates: Array, h_gates: Array, cell: Array, bias_i: Maybe, bias_h: Maybe) -> Any:
    i, f, g, o = jnp.split(_biased(x_gates, bias_i) + _biased(h_gates, bias_h), 4, 1)
    i, f, g, o = lax.logistic(i), lax.logistic(f), lax.tanh(g), lax.logistic(o)
    cell = f * cell + i * g
    return o * lax.tanh(cell), cell, jnp.concatenate([i, f, g, o], 1)


@lowers(aten._thnn_fused_lstm_cell_backward_impl, promote="widen")
def lstm_cell_backward(
    d_hidden: Maybe, d_cell: Maybe, before: Array, after: Array, saved: Array, has_bias: bool
) -> Any:
    i, f, g, o = jnp.split(saved, 4, 1)
    d_h, squashed = jnp.zeros_like(after) if d_hidden is None else d_hidden, lax.tanh(after)
    d_c = _biased(d_h * o * (1 - squashed * squashed), d_cell)
    parts = [
        d_c * g * i * (1 - i),
        d_c * before * f * (1 - f),
        d_c * i * (1 - g * g),
        d_h * squashed * o * (1 - o),
    ]
    gates = jnp.concatenate(parts, 1)
    return gates, d_c * f, summed(gates, axes=[0]) if has_bias else None


@lowers(aten._thnn_fused_gru_cell, promote="widen")
def gru_cell(x_gates: Array, h_gates: Array, hidden: Array, bias_i: Maybe, bias_h: Maybe) -> Any:
    input_r, input_z, input_n = jnp.split(_biased(x_gates, bias_i), 3, 1)
    hidden_r, hidden_z, hidden_n = jnp.split(_biased(h_gates, bias_h), 3, 1)
    r, z = lax.logistic(input_r + hidden_r), lax.logistic(input_z + hidden_z)
    n = lax.tanh(input_n + r * hidden_n)
    return n + z * (hidden - n), jnp.concatenate([r, z, n, hidden, hidden_n], 1)


@lowers(aten._thnn_fused_gru_cell_backward, promote="widen")
def gru_cell_backward(grad: Array, saved: Array, has_bias: bool) -> Any:
    r, z, n, hidden, hidden_n = jnp.split(saved, 5, 1)
    d_n = grad * (1 - z) * (1 - n * n)
    d_r, d_z = d_n * hidden_n * r * (1 - r), grad * (hidden - n) * z * (1 - z)
    gates = jnp.concatenate([d_r, d_z, d_n], 1), jnp.concatenate([d_r, d_z, d_n * r], 1)
    return *gates, grad * z, *(summed(g, axes=[0]) if has_bias else None for g in gates)


@infers(aten._thnn_fused_lstm_cell)
def _(x_gates: torch.Tensor, h_gates: torch.Tensor, cell: torch.Tensor, *biases: Any) -> Any:
    batch, size = cell.shape
    torch._check(x_gates.shape == h_gates.shape == (batch, 4 * size))
    return (*(x_gates.new_empty(batch, size * parts) for parts in (1, 1, 4)),)


@infers(aten._thnn_fused_gru_cell)
def _(x_gates: torch.Tensor, h_gates: torch.Tensor, hidden: torch.Tensor, *biases: Any) -> Any:
    batch, size = hidden.shape
    torch._check(x_gates.shape == h_gates.shape == (batch, 3 * size))
    return x_gates.new_empty(batch, size), x_gates.new_empty(batch, 5 * size)


@infers(aten._thnn_fused_gru_cell_backward)
def _(grad: torch.Tensor, saved: torch.Tensor, has_bias: bool) -> Any:
    batch, size = grad.shape
    gates, bias = saved.new_empty(batch, 3 * size), saved.new_empty(3 * size)
    return gates, gates, saved.new_empty(batch, size), bias, bias
