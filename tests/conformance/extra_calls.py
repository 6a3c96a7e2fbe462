"""Calls that reach the hand-written operators which no sample of `op_db` does on the CPU."""

import torch
import torch.nn.functional as F

import torch_xlaplugin

aten = torch.ops.aten
ours = torch.ops.xlaplugin


def _x(*shape):
    return torch.rand(shape) + 0.5


def _ints(*values):
    return torch.tensor(values)


def _float8(*shape):
    return _x(*shape).to(torch.float8_e4m3fn)


def _trained(function, *shapes):
    """Forward and backward on the device, where torch picks other operators than on the CPU."""
    inputs = [_x(*shape).to("xla").requires_grad_() for shape in shapes]
    result = function(*inputs)
    (result[0] if isinstance(result, tuple) else result).sum().backward()


def _stepped(optimizer, **options):
    parameter = _x(3).requires_grad_()
    parameter.grad = _x(3)
    optimizer([parameter], fused=True, **options).step()


def _bags(weight, scales):
    indices, offsets = _ints(0, 2, 1).to("xla"), _ints(0, 2).to("xla")
    return F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=scales)


def _resized(op, rank):
    return _trained(lambda x: op(x, [4] * rank, False), [1, 2] + [3] * rank)


CALLS = [
    lambda: (_ints(1, 2) << _ints(2, 1), _ints(8, 9) >> _ints(2, 1)),
    lambda: [op(_x(2), 2) for op in (aten.add.Scalar, aten.sub.Scalar, aten.rsub.Scalar)],
    lambda: torch._assert_async(_x()),
    lambda: aten._index_put_impl(_x(3), [_x(3) > 1], _x()),
    lambda: aten._unsafe_index(_x(3), [_ints(2)]),
    lambda: aten._unsafe_index_put(_x(3), [_ints(2)], _x(1)),
    lambda: torch.repeat_interleave(_ints(1, 2), output_size=3),
    lambda: torch.searchsorted(torch.arange(4.0), _x(2)),
    lambda: aten._logcumsumexp(_x(3), 0),
    lambda: aten._cholesky_solve_helper(_x(2, 1), torch.eye(2), False),
    # Experts, quantized weights, and rows of unequal length
    lambda: _trained(
        lambda x, w: torch._grouped_mm(x, w, _ints(3, 8).int().to("xla")), (8, 4), (2, 4, 4)
    ),
    lambda: torch._weight_int8pack_mm(_x(2, 16), _x(4, 16).char(), _x(4)),
    lambda: torch._int_mm(_x(32, 32).char(), _x(32, 32).char()),
    lambda: torch._scaled_mm(
        _float8(16, 32), _float8(16, 32).t(), _x(), _x(), out_dtype=torch.float
    ),
    lambda: torch._convert_weight_to_int4pack(_x(8, 16).byte(), 2),
    lambda: torch._weight_int4pack_mm(_x(2, 32), _x(1, 1, 32, 1).int(), 32, _x(1, 8, 2)),
    lambda: aten._jagged_to_padded_dense_forward(_x(3, 2), [_ints(0, 1, 3)], [2]),
    lambda: aten._padded_dense_to_jagged_forward(_x(2, 2, 2), [_ints(0, 1, 3)], 3),
    lambda: torch._convert_indices_from_csr_to_coo(_ints(0, 1, 3), _ints(0, 0, 1)),
    lambda: torch._convert_indices_from_coo_to_csr(_ints(0, 1, 1), 2),
    lambda: [_stepped(torch.optim.Adagrad, lr=lr) for lr in (0.1, torch.tensor(0.1))],
    # Random numbers
    lambda: torch._sample_dirichlet(_x(3)),
    lambda: torch._dirichlet_grad(_x(3) / 2, _x(3), _x(3) + 2),
    lambda: torch._standard_gamma(_x(3)),
    lambda: torch._standard_gamma_grad(_x(3), _x(3)),
    lambda: torch.binomial(torch.full([3], 9.0), _x(3) / 2),
    lambda: torch.poisson(_x(3)),
    lambda: torch.native_dropout(_x(3), 0.5, True),
    lambda: (torch.rand_like(_x(3)), _x(3).random_(), _x(3).random_(2, 9), torch.randperm(5)),
    lambda: F.rrelu(_x(3), training=True, inplace=True),
    # Layers
    lambda: _trained(_bags, (3, 2), (3,)),
    lambda: F.embedding_bag(_ints(0, 2, 1), _x(3, 2), _ints(0, 2)),
    lambda: aten._embedding_bag_dense_backward(
        _x(2, 2), _ints(0, 2, 1), _ints(0, 0, 1), _ints(2, 1), _ints(0, 0), 3, False, 0, None
    ),
    lambda: F.embedding(_ints(0, 2), _x(3, 2), max_norm=1.0),
    lambda: _trained(lambda x: F.unfold(x, 2), (1, 2, 3, 3)),
    lambda: _trained(lambda v, g: torch._weight_norm(v, g), (2, 3), (2, 1)),
    lambda: _trained(lambda x: aten._upsample_nearest_exact3d(x, [4] * 3), (1, 1, 3, 3, 3)),
    lambda: _resized(aten._upsample_bicubic2d_aa, 2),
    lambda: hasattr(aten, "_upsample_lanczos2d_aa") and _resized(aten._upsample_lanczos2d_aa, 2),
    lambda: _trained(aten._thnn_fused_lstm_cell, (2, 4), (2, 4), (2, 1)),
    lambda: _trained(aten._thnn_fused_gru_cell, (2, 3), (2, 3), (2, 1)),
    lambda: _trained(F.scaled_dot_product_attention, *[(1, 2, 4, 8)] * 3),
    # The pieces of SyncBatchNorm
    lambda: aten.batch_norm_stats(_x(4, 2), 1e-5),
    lambda: aten.batch_norm_update_stats(_x(4, 2), _x(2), _x(2), 0.1),
    lambda: aten.batch_norm_elemt(_x(4, 2), _x(2), _x(2), _x(2), _x(2), 1e-5),
    lambda: aten.batch_norm_gather_stats_with_counts(
        _x(4, 2), _x(3, 2), _x(3, 2), _x(2), _x(2), 0.1, 1e-5, _x(3)
    ),
    lambda: aten.batch_norm_backward_reduce(
        _x(4, 2), _x(4, 2), _x(2), _x(2), _x(2), True, True, True
    ),
    lambda: aten.batch_norm_backward_elemt(
        _x(4, 2), _x(4, 2), _x(2), _x(2), _x(2), _x(2), _x(2), _ints(4).int()
    ),
    lambda: torch_xlaplugin.call_jax(lambda x: x * x, (_x(3).to("xla"),)),
    # Sharding and collectives
    lambda: ours.barrier([_x(3), _x(2)]),
    lambda: ours.constrain(_x(4, 2), [2, 2], "[[0], [1]]"),
    lambda: ours.to_shard(_x(4, 2), [], "[]"),
    lambda: ours.from_shards(_x(4, 2), [], "[]"),
    lambda: ours.collective(_ints(0)[0].int(), [_x(4)], "all_reduce:sum", 2, [0, 1], []),
    # Training
    lambda: _stepped(torch.optim.Adam),
    lambda: _stepped(torch.optim.AdamW),
    lambda: _stepped(torch.optim.SGD, momentum=0.9),
    lambda: torch._amp_foreach_non_finite_check_and_unscale_([_x(3)], torch.zeros(1), _x(1)),
    lambda: torch._amp_update_scale_(_x(1), _ints(0).int(), torch.zeros(1), 2.0, 0.5, 10),
]
