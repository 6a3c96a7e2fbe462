"""Mistakes that need no values are errors at the call."""

import pytest
import torch
import torch.nn.functional as F
from support import XLA, every_mode, samples

import torch_xlaplugin as xla

pytestmark = every_mode

MISTAKES = {
    "broadcast": lambda x: x + x.t(),
    "product": lambda x: x @ x,
    "product of two dtypes": lambda x: x @ x.t().double(),
    "dim": lambda x: x.sum(2),
    "view": lambda x: x.t().view(6),
    "select": lambda x: x[2],
    "cat": lambda x: torch.cat([x, x.t()]),
    "float into int": lambda x: x.long().add_(0.5),
    "bitwise float": lambda x: x & x,
    "float index": lambda x: x[x],
    "in-place broadcast": lambda x: x[0].add_(x),
    "copy": lambda x: x.copy_(x.t().clone()),
    "upload": lambda x: x.copy_(torch.ones(5)),
    "download": lambda x: torch.ones(5).copy_(x),
    "expanded": lambda x: x[0].expand(2, 3).add_(1),
    "overlap": lambda x: x.view(6)[1:].add_(x.view(6)[:5]),
    "overlapping copy": lambda x: x.view(6)[1:].copy_(x.view(6)[:5]),
    "past the storage": lambda x: x.as_strided([7], [1]),
    "negative size": lambda x: x.new_ones(-1),
    "item": lambda x: x.item(),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_at_the_call_as_in_eager(mistake):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        mistake(torch.ones(2, 3))
    x = torch.ones(2, 3).to(XLA)
    with pytest.raises(expected.type):
        mistake(x)
    assert samples("ExecuteTime") == 0
    assert x.tolist() == [[1] * 3] * 2


WRONG_DTYPES = {
    "index_add": lambda x, i: x.index_add(0, i, x.double()),
    "index_copy": lambda x, i: x.index_copy(0, i, x.half()),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x.double()),
    "bce": lambda x, i: F.binary_cross_entropy(x, x.double()),
    "nll_loss": lambda x, i: F.nll_loss(x, i.int()),
    "class weights": lambda x, i: F.nll_loss(x, i, x[0].double()),
    "layer_norm": lambda x, i: F.layer_norm(x, [64], x[0].double()),
    "softmax": lambda x, i: x.long().softmax(1),
    "convolution": lambda x, i: F.conv1d(x[:, None], x[:2, None, :3].double()),
    "product": lambda x, i: x @ x[:4].t().half(),
    "cdist": lambda x, i: torch.cdist(x, x[:4].double(), p=1),
}


@pytest.mark.parametrize("mistake", WRONG_DTYPES.values(), ids=WRONG_DTYPES)
@pytest.mark.parametrize("rows", [4, 8192, 100_000])
def test_wrong_dtypes_are_refused_at_any_size(mistake, rows):
    for device in ("cpu", XLA):
        index = torch.zeros(rows, dtype=torch.long, device=device)
        with pytest.raises(RuntimeError):
            mistake(torch.zeros(rows, 64, device=device), index)


@pytest.mark.parametrize(
    "mix",
    [torch.add, torch.mm, torch.Tensor.mul_, lambda a, b: torch.cat([a, b]), F.linear],
)
def test_mixing_devices_is_refused(mix):
    for first, second in ((XLA, "cpu"), ("cpu", XLA)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(torch.ones(2, 2, device=first), torch.ones(2, 2, device=second))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.quantize_per_tensor(x.cpu(), 0.1, 0, torch.qint8).to(XLA),
        lambda x: torch.empty(2, dtype=torch.qint8, device=XLA),
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
    ],
)
def test_quantized_and_strided_nested_tensors_are_refused(make):
    with pytest.raises(NotImplementedError, match=r"quantized or (strided )?nested"):
        make(torch.eye(2).to(XLA))
    xla.sync(wait=True)
