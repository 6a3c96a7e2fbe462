"""After an error that only the program could find, no state is lost and the next batch trains."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, samples, too_much, twins, unbounded
from torch import nn

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._executor.compile import compiler
from torch_xlaplugin.amp import syncfree

GOOD = [([1, 2, 3], [0, 1, 2]), ([4, 5, 1], [2, 2, 0]), ([7, 0, 2], [1, 0, 1])]
BAD = {"index": ([1, 99, 3], [0, 1, 2]), "label": ([1, 2, 3], [0, 7, 2])}


def _network():
    return nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def _loss(model, batch):
    ids, labels = (unbounded(part, model[0].weight.device) for part in batch)
    return F.cross_entropy(model(ids), labels)


def _train(model, optimizer, batches, end=xla.sync):
    skipped = 0
    for batch in batches:
        try:
            optimizer.zero_grad()
            loss = _loss(model, batch)
            loss.backward()
            optimizer.step()
            end()
            loss.item()
        except IndexError:
            skipped += 1
    return skipped, model.state_dict(), optimizer.state_dict()["state"]


OPTIMIZERS = {
    "AdamW, fused": functools.partial(torch.optim.AdamW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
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


@pytest.mark.parametrize("end", [xla.sync, lambda: None], ids=["marked", "unmarked"])
def test_the_first_batch_may_be_the_bad_one(end):
    expected, actual = (
        _train(net, OPTIMIZERS["momentum"](net.parameters(), lr=0.01), [BAD["index"], *GOOD], end)
        for net in twins(_network())
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def _zeroing_last(model, loss):
    loss.backward()
    loss.item()
    with torch.no_grad():
        for param in model.parameters():
            param -= 0.1 * param.grad
    model.zero_grad()


def _rebinding(model, loss):
    model.zero_grad()
    loss.backward()
    for param in model.parameters():
        param.data = param.data - 0.1 * param.grad
    loss.item()


@pytest.mark.parametrize("learn", [_zeroing_last, _rebinding])
def test_a_batch_of_nan_gives_gradients_of_zero(execution, learn):
    batches = torch.rand(4, 5, 3)
    batches[2, 0, 0] = torch.nan

    def train(model):
        skipped = []
        for index, x in enumerate(batches.to(model.weight.device)):
            try:
                learn(model, F.binary_cross_entropy(model(x).sigmoid(), torch.ones_like(x)))
            except RuntimeError:
                skipped.append(index)
        return skipped, model.state_dict()

    assert_close(*map(train, twins(nn.Linear(3, 3))))


def test_a_scaler_that_is_interrupted_after_unscaling_takes_the_next_step():
    def train(model):
        device = model[0].weight.device.type
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
        for batch in GOOD[0], BAD["label"], GOOD[1]:
            with contextlib.suppress(IndexError):
                optimizer.zero_grad()
                scaler.scale(_loss(model, batch)).backward()
                scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
        return model.state_dict()

    assert_close(*map(train, twins(_network())))


def test_a_step_too_large_leaves_no_gradient_that_stops_the_next():
    reference, model = twins(nn.Linear(3, 3))
    x = torch.ones(3)
    with pytest.raises(torch.OutOfMemoryError):
        _zeroing_last(model, model(x.to(XLA)).sum() * too_much(x.to(XLA)))
    for net in reference, model:
        _zeroing_last(net, net(x.to(net.weight.device)).sum())
    assert_close(model.state_dict(), reference.state_dict())


def test_a_loop_so_long_that_it_is_split_keeps_its_state_too():
    total, table = torch.zeros(1).to(XLA), torch.ones(3).to(XLA)
    for index in unbounded([[0]] * 2000 + [[3]] + [[0]] * 99):
        total += table[index]
    with pytest.raises(IndexError):
        total.item()
    assert total.item() == 2000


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
    table[unbounded([0])]
    x[1:].add_(2)
    table[unbounded([3])]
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
