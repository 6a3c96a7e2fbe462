import pytest
import torch
from support import XLA, assert_close, assert_like_eager, every_mode, samples, to, twins
from torch import nn

import torch_xlaplugin
from torch_xlaplugin.debug import metrics


def grouped(a, b, ends):
    y = torch._grouped_mm(a.requires_grad_(), b.requires_grad_(), ends)
    return y, torch.autograd.grad(y, (a, b), y.detach().cos())


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def test_every_routing_has_one_program():
    x, weights = torch.randn(40, 8), torch.randn(4, 12, 8)
    for ends in [(10, 20, 30, 40), (0, 0, 40, 40), (1, 2, 3, 40), (6, 17, 39, 40)]:
        assert_like_eager(lambda x, w, ends: grouped(x, w.mT, ends), x, weights, offsets(*ends))
    assert samples("CompileTime") == 1


@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [
        ((2, 8), (5, 8, 4), offsets(0, 1, 1, 1, 2)),
        ((8, 24), (24, 4), offsets(4, 4, 24)),
        ((3, 4, 8), (8, 24), offsets(8, 12, 24)),
        ((3, 4, 8), (3, 8, 4), None),
    ],
)
def test_each_form_of_grouped_product(a, b, ends):
    assert_like_eager(grouped, torch.randn(a), torch.randn(b), ends)


def test_one_groups_nan_stays_out_of_the_others():
    x = torch.randn(16, 4).index_fill(0, torch.tensor(5), torch.nan)
    assert_like_eager(grouped, x, torch.randn(2, 4, 4), offsets(6, 16))


def test_offsets_that_fall_are_an_error():
    y = torch._grouped_mm(*to(XLA, (torch.ones(8, 4), torch.ones(2, 4, 4), offsets(5, 3))))
    with pytest.raises(RuntimeError, match="needs offsets that rise to at most 8"):
        y.cpu()


@pytest.mark.parametrize("rows", [2, 20])
def test_int8_products(rows):
    weight, x = (torch.randint(-128, 128, (n, 32), dtype=torch.int8) for n in (600, rows))
    assert_like_eager(lambda x, w: torch._int_mm(x, w.t()), x, weight)
    scales = torch.rand(600) / 100
    assert_like_eager(torch._weight_int8pack_mm, torch.randn(rows, 32), weight, scales)


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 48))], ids=["tensor", "rows"])
def test_float8_products(scales):
    a, b = (torch.randn(n, 32).to(torch.float8_e4m3fn) for n in (16, 48))
    of_a, of_b, bias = *(torch.rand(shape) for shape in scales), torch.randn(48)
    actual = torch._scaled_mm(*to(XLA, (a, b.t(), of_a, of_b, bias)), out_dtype=torch.float32)
    assert_close(actual, a.float() @ b.float().t() * of_a * of_b + bias)
    assert metrics.executed_fallback_ops() == []


@every_mode
@pytest.mark.parametrize("inner", [2, 8])
def test_int4_weights_are_packed_as_on_cuda(inner):
    numbers, x, affine = torch.randint(16, (16, 256)), torch.randn(3, 256), torch.rand(4, 16, 2)
    pairs = (numbers[:, ::2] << 4 | numbers[:, 1::2]).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs.to(XLA), inner)
    # Lane 6 of a tile has column 1, and the third pair of each eight numbers.
    fields = numbers[9, 16 * inner + torch.tensor([4, 12, 20, 28, 5, 13, 21, 29])]
    assert packed[1, 1, 6, 0].item() % 2**32 == sum(
        n << 4 * i for i, n in enumerate(fields.tolist())
    )
    scale, zero = affine.repeat_interleave(64, 0).unbind(2)
    actual = torch._weight_int4pack_mm(x.to(XLA), packed, 64, affine.to(XLA))
    assert_close(actual, x @ ((numbers.t() - 8) * scale + zero), rtol=1e-4, atol=1e-4)


def test_int4_operands_that_do_not_fit():
    pairs = torch.zeros(8, 32, dtype=torch.uint8).to(XLA)
    with pytest.raises(RuntimeError, match="needs 2, 4 or 8 inner tiles"):
        torch._convert_weight_to_int4pack(pairs, 8)
    packed, x = torch._convert_weight_to_int4pack(pairs, 2), torch.ones(1, 64).to(XLA)
    with pytest.raises(RuntimeError, match=r"scales of shape \(k / 32, n, 2\)"):
        torch._weight_int4pack_mm(x, packed, 32, x)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)], ids=["number", "tensor"])
def test_fused_adagrad(lr):
    def train(model):
        options = {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}
        optimizer = torch.optim.Adagrad(model.parameters(), lr, fused=True, **options)
        for _ in range(3):
            model(model.weight.detach()).square().sum().backward()
            optimizer.step()
            torch_xlaplugin.sync()
        return model.state_dict()

    assert_close(*map(train, reversed(twins(nn.Linear(3, 3)))))
    assert metrics.executed_fallback_ops() == []
