"""Steps whose sizes change share a few programs, and their padding never shows."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, attended, samples, spoiled_padding, to, twins, unbounded
from torch import nn

from torch_xlaplugin import sync
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.shapes import routing
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin.debug import metrics


def compiles():
    return samples("CompileTime")


def count(name):
    return metrics.counter_value(name) or 0


def test_ragged_training_has_one_program_for_the_model_and_one_for_the_optimizer():
    def train(model, batches):
        optimizer = torch.optim.AdamW(model.parameters())
        for ids in batches:
            F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            sync()
        return model.state_dict()

    host, device = twins(nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9)))
    batches = [torch.randint(9, (4, length)) for length in (21, 18, 30, 23, 5, 27, 32)]
    assert_close(train(device, to(XLA, batches)), train(host, batches))
    assert (compiles(), count("PaddedRun"), count("SplitStep")) == (3, 6, 6)
    assert next(reversed(executor.programs.entries.values())).graph.donated


def test_a_growing_cache_stays_padded_on_the_device():
    cache, expected = torch.zeros(2, 3, 4).to(XLA), torch.zeros(2, 3, 4)
    for step in range(40):
        cache, expected = (torch.cat([x, x.mean(1, True) + step], 1) for x in (cache, expected))
        sync()
    assert (compiles(), count("ResizedBuffer")) == (2, 1)
    assert_close(cache, expected)


def test_a_model_keeps_its_program_beside_a_patch_of_any_size():
    def total(x, top, left):
        x = x.clone()
        x[:, top:9, left : 2 * left] = -x[:, : 9 - top, :left]
        for _ in range(20):
            x = x.sin()
        return x.sum()

    x = torch.randn(3, 16, 16)
    for top, left in (2, 5), (6, 2), (1, 7), (4, 3):
        assert_close(total(x.to(XLA), top, left), total(x, top, left))
    assert [len(p.graph.nodes) > 20 for p in executor.programs.entries.values()] == [1, 0, 1]


def test_a_step_is_not_split_for_a_call_that_other_work_has_made_at_another_size():
    x = torch.ones(7).to(XLA).neg()
    sync()
    x = torch.ones(9).to(XLA).neg()
    for _ in range(20):
        x = x.sin()
    sync()
    assert (compiles(), count("SplitStep")) == (2, 0)


def test_an_operator_with_no_rule_compiles_only_itself_again():
    def step(x):
        return (torch.fft.fft(x.exp().sin(), dim=0).abs() + 1).log().sum(0)

    for rows in 17, 11, 13, 14, 9:
        x = torch.randn(rows, 3)
        assert_close(step(x.to(XLA)), step(x))
    programs = list(executor.programs.entries.values())[2:]
    exact = [program for program in programs if not program.route.bucket]
    assert (len(programs), [len(program.graph.nodes) for program in exact]) == (5, [1, 1, 1])
    assert "aten::_fft_r2c has no rule" in exact[-1].route.refusal


def test_a_coincidence_in_the_first_sizes_costs_only_a_compile():
    def step(x, y):
        return x.sum(0) * len(x) + y.mean(0)

    for sizes in (5, 5), (7, 7), (6, 9), (9, 4):
        x, y = (torch.randn(size, 3) for size in sizes)
        assert_close(step(x.to(XLA), y.to(XLA)), step(x, y))
    assert compiles() == 3


def test_a_variant_of_a_padded_step_is_padded_at_once():
    def step(x, is_logged):
        y = x.sin().softmax(0).cumsum(0)
        return (y.neg() if is_logged else y).sum(0)

    for rows, is_logged in (5, False), (7, False), (9, True), (6, True):
        x = torch.randn(rows, 3)
        assert_close(step(x.to(XLA), is_logged), step(x, is_logged))
    assert (compiles(), count("PaddedRun")) == (3, 3)


def test_tracing_with_sizes_keeps_no_tensor_of_the_script_alive():
    def step(rows):
        x = torch.ones(rows, 3).to(XLA).exp()
        x.sum().item()
        return weakref.ref(x)

    gc.disable()
    try:
        assert [step(rows)() for rows in range(5, 11)] == [None] * 6
    finally:
        gc.enable()


def test_a_shape_that_keeps_coming_gets_an_exact_program():
    for rows in [9, 11] * 20:
        assert torch.ones(rows, 2).to(XLA).sum().item() == 2 * rows
    assert (compiles(), count("PaddedRun")) == (3, 15)


def test_a_bucket_that_has_wasted_a_compiles_time_is_replaced(monkeypatch):
    monkeypatch.setattr(routing, "cost_ns", lambda _: 2e7)
    for rows in 1020, 1021, *range(100, 140):
        assert torch.ones(rows, 1 << 13).to(XLA).sum().item() == rows << 13
    programs = executor.programs.entries.values()
    assert [p.route.bucket.roots[0].extent for p in programs if p.route.bucket] == [1024, 256]


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "uniform": torch.rand_like,
    "integers": lambda x: torch.randint(9, x.shape, device=x.device),
    "attention": lambda x: torch.cat(
        attended_with_dropout(*(x.bfloat16()[None] + shift for shift in range(3)))
    ),
}


def attended_with_dropout(q, k, v):
    y = F.scaled_dot_product_attention(q, k, v.requires_grad_(), dropout_p=0.5)
    return y.detach(), *torch.autograd.grad(y.sum(), v)


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_random_numbers_are_those_of_the_exact_program(draw):
    def drawn(rows):
        torch.manual_seed(rows)
        return draw(torch.ones(2, rows, 8).to(XLA)).cpu()

    with spoiled_padding():
        _, padded = drawn(5), drawn(11)
    assert count("PaddedRun") == 1
    executor.renew()
    assert_close(padded, drawn(11))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_hides_padded_keys_whatever_the_two_lengths(causal):
    with spoiled_padding():
        for queries, keys in (5, 9), (12, 7), (7, 11):
            q, k, v, grad = (torch.randn(2, 2, n, 8) for n in (queries, keys, keys, queries))
            mask = None if causal else torch.randn(2, 1, queries, keys)
            operands = q, k, v, grad, mask
            assert_close(attended(*to(XLA, operands), causal), attended(*operands, causal))
    assert count("PaddedRun") == 2


def test_an_index_is_checked_against_the_true_size():
    def looked_up(rows, indices):
        return torch.arange(float(rows)).to(XLA)[unbounded(indices)].tolist()

    with spoiled_padding():
        assert looked_up(5, [4, 0, -1]) == [4, 0, 4]
        assert looked_up(7, [6, -7, 1, -1, 2]) == [6, 0, 1, 6, 2]
        with pytest.raises(IndexError, match=r"outside \[-6, 6\)"):
            looked_up(6, [1, 6])
    assert count("PaddedRun") == 2


def test_a_padded_result_has_its_true_shape_for_every_reader():
    for rows in 5, 7:
        y = torch.ones(rows, 2).to(XLA) * 2
        sync()
    assert count("PaddedRun") == 1
    assert torch.from_dlpack(y).shape == (7, 2)
    assert torch.linalg.matrix_norm(y, 2).item() == pytest.approx(56**0.5)
    assert y.tolist() == [[2, 2]] * 7


def test_a_new_size_is_recorded_without_jax(monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    layer.to(XLA).requires_grad_(False)
    for length in 5, 7:
        layer(torch.ones(3, length, 8).to(XLA)).cpu()
    monkeypatch.setattr(Call, "_trace", None)
    layer(torch.ones(3, 6, 8).to(XLA)).cpu()
    assert count("PaddedRun") == 2 and metrics.executed_fallback_ops() == []


def test_a_bucket_that_fails_to_compile_leaves_the_step_to_an_exact_program(monkeypatch):
    build = executor.compiler.builder

    def failing(target, *rest):
        if target.graph.exact is not target.graph:
            raise RuntimeError("no room")
        return build(target, *rest)

    monkeypatch.setattr(executor.compiler, "builder", failing)
    for rows in 3, 5, 6:
        assert torch.ones(rows).to(XLA).sum().item() == rows
    assert (compiles(), count("PaddedRun")) == (3, 0)


def test_static_shapes_turn_padding_off(static_shapes):
    assert [torch.ones(n).to(XLA).sum().item() for n in (3, 4, 5)] == [3, 4, 5]
    assert compiles() == 3
