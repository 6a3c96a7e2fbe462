"""Interpreted and compiled work gives the same numbers, layouts and errors."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, running, samples, to, twins
from torch import nn

import torch_xlaplugin as xla
from torch_xlaplugin.debug import metrics

pytestmark = pytest.mark.cpu


def in_each_way(function):
    """Its results when compiled, when dispatched eagerly, and when recorded and interpreted."""

    def run():
        torch.manual_seed(3)
        results = function()
        xla.sync()
        return results

    with running("compile"):
        compiled = run()
    metrics.clear_all()
    with running("recorded"):
        return compiled, run(), run()


def on_device(*shape, dtype=torch.float32):
    return torch.linspace(0.05, 0.95, torch.Size(shape).numel()).view(shape).to(dtype).to(XLA)


SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype, device=XLA),
    "rand_like": lambda x: torch.rand_like(x.T),
    "uniform_": lambda x: x.T[::2].uniform_(-2, 5),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype, device=XLA),
    "randn_like": lambda x: torch.randn_like(x.T),
    "normal_": lambda x: x.normal_(1, 3),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.T.bernoulli_(0.3),
    "bernoulli_ of a tensor": lambda x: torch.empty_like(x).bernoulli_(x[0]),
    "randint": lambda x: torch.randint(-5, 1000, x.shape, device=XLA),
    "large randint": lambda x: torch.randint(2**62 + 12345, x.shape, device=XLA),
    "dropout": lambda x: F.dropout(x.T, 0.3),
    "own generator": lambda x: x.normal_(generator=torch.Generator(XLA).manual_seed(1)),
    "nothing": lambda x: torch.rand_like(x[:0]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_common_samplers_give_the_same_numbers_with_no_compile(name, dtype):
    def draw():
        return SAMPLERS[name](on_device(300, 120, dtype=dtype)), torch.xla.get_rng_state()

    compiled, *interpreted = in_each_way(draw)
    assert samples("CompileTime") == samples("PersistentCacheLoadTime") == 0
    for results in interpreted:
        # The inverse of the error function is steep in the tails, and each way has its own.
        assert_close(
            results, compiled, **({"rtol": 1e-5, "atol": 1e-5} if dtype.itemsize > 2 else {})
        )
        assert results[0].stride() == compiled[0].stride()


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.exponential_(),
        lambda x: torch.multinomial(x, 2),
        lambda x: x[torch.randperm(6, device=XLA)],
        lambda x: torch.randint(9, (4,), dtype=torch.uint8, device=XLA),
        lambda x: torch.randn(3, dtype=torch.complex64, device=XLA),
        lambda x: F.rrelu(x - 0.5, training=True),
    ],
)
def test_other_samplers_run_as_programs_of_their_own(draw):
    compiled, *others = in_each_way(lambda: draw(on_device(6, 5) + 0) + 1)
    assert_close(others, [compiled] * 2)


def attend(x, **options):
    return F.scaled_dot_product_attention(
        x, x[:, :2] * 2, x[:, :2].flip(-1), enable_gqa=True, **options
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 5, 2), (3, 2, 4)),
        (lambda: nn.GRU(4, 5, bias=False), (3, 2, 4)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), (5, 3, 8)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
    ],
)
@pytest.mark.parametrize(
    "ways", [("interpret",) * 2, ("compile", "interpret"), ("interpret", "compile")]
)
def test_forward_and_backward_may_each_go_either_way(make, shape, ways):
    def step(model, x):
        with running(ways[0]):
            y = model(x.requires_grad_())
            loss = (y[0] if isinstance(y, tuple) else y).sin().sum()
        with running(ways[1]):
            return loss, torch.autograd.grad(loss, [x, *model.parameters()]), list(model.buffers())

    (reference, model), x = twins(make()), torch.randn(shape)
    assert_close(step(model, x.to(XLA)), step(reference, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mask", [None, (5, 5), (2, 1, 5, 1), (1, 5)])
def test_attention_with_any_mask(mask):
    x, bias = torch.randn(2, 4, 5, 8), mask and torch.rand(mask) > 0.4

    def step(x, bias):
        y = attend(x.requires_grad_(), attn_mask=bias)
        return y, torch.autograd.grad(y.sin().sum(), x)

    for results in in_each_way(lambda: step(*to(XLA, (x, bias)))):
        assert_close(results, step(x.clone(), bias))


def test_adam_with_gradients_that_lie_unlike_their_parameters(execution):
    def train(device):
        weight = torch.arange(12.0).view(3, 4).to(device).requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        for step in range(3):
            weight.grad = torch.arange(-5.0, 7).view(4, 3).to(device).T * (1 - step * 0.7)
            optimizer.step()
            xla.sync()
        return weight

    assert_close(train(XLA), train("cpu"))


def test_a_copy_does_not_see_a_later_write_in_place(execution):
    for _ in range(3):
        x = torch.zeros(4).to(XLA) + 1
        copy, on_host = x.clone(), x.cpu()
        x[1:].add_(1)
        xla.sync()
        assert (x.tolist(), copy.tolist(), on_host.tolist()) == ([1, 2, 2, 2], [1] * 4, [1] * 4)


def test_a_bad_label_leaves_the_state_as_it_was(execution):
    model = nn.Linear(3, 4).to(XLA)
    optimizer = torch.optim.Adam(model.parameters())

    def step(label):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.ones(1, 3).to(XLA)), torch.tensor([label]).to(XLA))
        loss.backward()
        optimizer.step()
        xla.sync(wait=True)

    for _ in range(3):
        step(1)
    before = to("cpu", (model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(IndexError):
        step(9)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    step(1)


def test_a_result_too_large_for_memory_is_that_error():
    with running("interpret"), pytest.raises(torch.OutOfMemoryError):
        torch.ones(1 << 50, device=XLA)


def test_get_stablehlo_gives_the_calls_that_have_run_at_once():
    x = torch.ones(3).to(XLA)
    with running("auto"):
        y = x.exp()
        y[1:].tanh_()
        z, other = y.clone().sqrt(), x.cos()
        text = xla.core.xla_model.get_stablehlo([z])
        assert [name in text for name in ("exponential", "tanh", "sqrt", "cosine")] == [1, 1, 1, 0]
        assert "cosine" in xla.core.xla_model.get_stablehlo()
        assert_close((z[0], other), (torch.tensor(0.5).exp(), torch.ones(3).cos()))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: F.nll_loss(x, index),
        lambda x, index: F.multi_margin_loss(x, index),
        lambda x, index: F.multilabel_margin_loss(x[0, :2], index),
        lambda x, index: F.embedding(index, x),
        lambda x, index: F.embedding_bag(index[None], x),
        lambda x, index: F.max_unpool1d(x[:1, :2], index[None], 2),
        lambda x, index: x.gather(1, index[None]),
        lambda x, index: x.index_select(0, index),
        lambda x, index: x[index],
    ],
)
def test_a_bad_index_raises_eagers_exception(execution, call):
    x, good, bad = torch.ones(2, 3), torch.tensor([0, 1]), torch.tensor([0, 9])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        call(x, bad)
    call(*to(XLA, (x, good)))
    xla.sync()
    with pytest.raises(expected.type):
        call(*to(XLA, (x, bad))).cpu()


def test_a_failed_check_among_calls_that_run_at_once_stops_the_optimizer():
    def train(model, optimizer, labels):
        for label in labels:
            with contextlib.suppress(IndexError):
                optimizer.zero_grad()
                model(torch.tensor([label]).to(model.weight.device)).sum().backward()
                optimizer.step()
                xla.sync(wait=True)
        return model.weight, optimizer.state_dict()["state"]

    reference, model = twins(nn.Embedding(7, 5))
    with running("recorded"):
        model(torch.tensor([0]).to(XLA))  # This call alone is recorded from now on.
        xla.sync()
        actual = train(model, torch.optim.RMSprop(model.parameters()), [9, 1])
    assert_close(actual, train(reference, torch.optim.RMSprop(reference.parameters()), [9, 1]))
