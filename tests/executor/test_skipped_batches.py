"""A loop that catches a bad batch's error goes on from the state that eager would have."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, samples, twins
from torch import nn

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._executor import compiler
from torch_xlaplugin.amp import syncfree

GOOD = [([1, 2, 3], [0, 1, 2]), ([4, 5, 1], [2, 2, 0]), ([7, 0, 2], [1, 0, 1])]
BAD = {"index": ([1, 99, 3], [0, 1, 2]), "label": ([1, 2, 3], [0, 7, 2])}


def _network():
    return nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def _loss(model, batch):
    ids, labels = (torch.tensor(part).to(model[0].weight.device) for part in batch)
    return F.cross_entropy(model(ids), labels)


def _train(model, optimizer, batches, after_backward=lambda: None, end=xla.sync):
    skipped = 0
    for batch in batches:
        try:
            optimizer.zero_grad()
            loss = _loss(model, batch)
            loss.backward()
            after_backward()
            optimizer.step()
            end()
            loss.item()
        except IndexError:
            skipped += 1
    return skipped, model.state_dict(), optimizer.state_dict()["state"]


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "AdamW, one by one": functools.partial(torch.optim.AdamW, foreach=False),
    "AdamW, fused": functools.partial(torch.optim.AdamW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "RMSprop": torch.optim.RMSprop,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_weights_statistics_and_optimizer_state_are_eagers(optimizer):
    # Eager updates the running statistics before it meets a bad label, but not a bad index.
    batches = [GOOD[0], BAD["index"], GOOD[1], BAD["label"], BAD["index"], GOOD[2]]
    expected, actual = (
        _train(net, optimizer(net.parameters(), lr=0.01), batches) for net in twins(_network())
    )
    assert actual[0] == 3
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["Adam", "momentum", "RMSprop"])
def test_the_first_batch_may_be_the_bad_one(name):
    expected, actual = (
        _train(net, OPTIMIZERS[name](net.parameters(), lr=0.01), [BAD["index"], *GOOD])
        for net in twins(_network())
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "cuts", [{"end": lambda: None}, {"after_backward": xla.sync}], ids=["unmarked", "in two"]
)
def test_it_does_not_matter_where_the_step_is_cut(cuts):
    batches = [GOOD[0], BAD["label"], GOOD[1], BAD["index"], GOOD[2]]
    expected, actual = (
        _train(net, torch.optim.Adam(net.parameters(), lr=0.01), batches, **cuts)
        for net in twins(_network())
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_syncfree_optimizer_keeps_its_counts():
    reference, model = twins(_network())
    batches = [GOOD[0], BAD["label"], GOOD[1]]
    expected = _train(reference, torch.optim.AdamW(reference.parameters()), batches)
    actual = _train(model, syncfree.AdamW(model.parameters()), batches)
    assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-5)
    assert [state["step"].item() for state in actual[2].values()] == [2] * 5


def test_a_loop_that_reads_nothing_loses_only_the_bad_batch():
    reference, model = twins(_network())
    batches = [GOOD[0], BAD["index"], GOOD[1], GOOD[2]]
    _train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), batches)
    optimizer, errors = torch.optim.SGD(model.parameters(), lr=0.1), 0
    for batch in [*batches, None]:
        if batch:
            optimizer.zero_grad()
            _loss(model, batch).backward()
            optimizer.step()
        try:
            xla.sync(wait=not batch)
        except IndexError:
            errors += 1
    assert errors == 1
    assert_close(model.state_dict(), reference.state_dict())


def test_gradients_that_were_gathered_before_a_bad_batch_stay():
    def gather(model):
        for batch in GOOD[0], BAD["label"], GOOD[1]:
            try:
                _loss(model, batch).backward()
                xla.sync(wait=True)
            except IndexError:
                pass
        return [parameter.grad for parameter in model.parameters()]

    assert_close(*map(gather, twins(_network())))


def test_writes_before_the_bad_call_count_and_later_ones_do_not():
    x, table = torch.zeros(4).to(XLA), torch.ones(3).to(XLA)
    x.add_(1)
    table[torch.tensor([0]).to(XLA)]
    x[1:].add_(2)
    table[torch.tensor([3]).to(XLA)]
    x.mul_(10)
    with pytest.raises(IndexError):
        xla.sync(wait=True)
    assert x.tolist() == [1, 3, 3, 3]


def test_a_failed_compile_leaves_the_weights(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("no such instruction")

    weight = torch.full((23,), 5.0, device=XLA)
    xla.sync()
    weight.sub_(weight.sin())
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no such instruction"):
        patch.setattr(compiler, "lower", refuse)
        xla.sync()
    assert weight.tolist() == [5] * 23


def test_a_step_with_no_check_has_nothing_added():
    x = torch.ones(29, device=XLA)
    xla.sync()
    x.mul_(3)
    assert "select" not in xm.get_stablehlo([x])
    xla.sync(wait=True)
    assert samples("ExecuteTime") == 2
