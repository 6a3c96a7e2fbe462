"""Indices whose bounds are known need no check in the program, and a bad one raises as in eager."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, samples, to

import torch_xlaplugin as xla
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin.debug import metrics

# Each takes a 3x3 tensor and one index.
INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i.int()),
    "index": lambda x, i: x[i, i * 0],
    "index_put_": lambda x, i: x.index_put_([i], x[0] + 1),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter_": lambda x, i: x.scatter_(0, i[None], 2.0),
    "index_add_": lambda x, i: x.index_add_(0, i, x[:1] + 1),
    "take": lambda x, i: x.take(i * 3),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], F.pad(i, (0, 1), value=-100)),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:1], i),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises_eagers_error_and_costs_no_program(name):
    x = torch.eye(3).to(XLA)
    for bad in 3, -4:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            INDEXED[name](torch.eye(3), torch.tensor([bad]))
        with pytest.raises(eager.type, match=re.escape(str(eager.value))):
            INDEXED[name](x, torch.tensor([bad]).to(XLA))
    assert samples("ExecuteTime") == 0
    good = torch.tensor([2])
    result = INDEXED[name](x, good.to(XLA))
    assert not _C.has_late_checks()
    assert_close(result, INDEXED[name](torch.eye(3), good))


def _floats(*shape):
    return torch.rand(shape, device=XLA)


# Each takes (4, 6) integers from 0 to 9, and gives indices into 10 rows.
IN_RANGE = {
    "views": lambda i: i.T[1:].contiguous().flip(0).repeat(1, 2),
    "joins": lambda i: torch.cat([F.pad(i, (1, 0), value=9).flatten(), torch.stack([i, i])[0, 0]]),
    "choices": lambda i: torch.where(i > 3, i, 0).masked_fill(i == 5, 2).roll(1),
    "writes": lambda i: i.new_zeros(8, 6).index_copy(0, torch.arange(4, device=XLA), i)[2:],
    "arithmetic": lambda i: (i * 3 + 1) // 4 + (i * 77 - 50) % 3,
    "positions": lambda i: (i > 0).int().cumsum(1) + 1,
    "lengths": lambda i: i.ne(0).sum(1),
    "clamped floats": lambda i: (_floats(5) * 99).int().clamp(0, 9),
    "gathered": lambda i: i[torch.randperm(4, device=XLA)].gather(1, i // 2).amax(0),
    "argmax": lambda i: _floats(2, 10).argmax(1) * (_floats(2, 2).min(1).indices),
    "topk and sort": lambda i: torch.cat([_floats(10).topk(2).indices, _floats(10).argsort()]),
    "draws": lambda i: torch.randint(10, (3,), device=XLA),
    "buckets": lambda i: torch.bucketize(_floats(4), _floats(9).sort().values),
    "bytes": lambda i: i.to(torch.uint8).long(),
}


@pytest.mark.parametrize("name", IN_RANGE)
def test_bounds_alone_pass_the_usual_indices(name):
    index = IN_RANGE[name](torch.arange(24).view(4, 6).remainder(10).to(XLA))
    F.embedding(index, torch.ones(10, 2).to(XLA))
    assert not _C.has_late_checks() and not metrics.counter_value("IndexCheckedOnHost")


@pytest.mark.parametrize("ignored", [-100, 255])
def test_an_ignored_label_stays_apart_across_steps_and_in_backward(ignored):
    labels = torch.tensor([[0, ignored, 2, 1]] * 700).to(XLA)[:, 1:].contiguous()
    xla.sync(wait=True)
    logits = _floats(2100, 3).requires_grad_()
    F.cross_entropy(logits, labels.view(-1), ignore_index=ignored).backward()
    assert not _C.has_late_checks() and not metrics.counter_value("IndexCheckedOnHost")


def test_of_a_dataset_on_the_device_only_the_bad_batch_raises_and_no_step_is_cut():
    labels = torch.zeros(1 << 18, dtype=torch.long).index_fill(0, torch.tensor(70), 5).to(XLA)
    logits, skipped = _floats(6, 3), []
    xla.sync(wait=True)
    metrics.clear_all()
    for step in range(14):
        try:
            F.cross_entropy(logits, labels[torch.arange(6).add(6 * step).to(XLA)]).item()
        except IndexError:
            skipped.append(step)
    assert (skipped, samples("ExecuteTime"), samples("CompileTime")) == ([11], 13, 1)


def test_a_call_that_keeps_waiting_to_find_good_values_checks_late():
    table, position, late = _floats(4, 2), torch.tensor([1, 2]).to(XLA), []
    for _ in range(12):
        position = position * 9 - position * 8
        xla.sync()
        F.embedding(position, table)
        late.append(_C.has_late_checks())
    assert late == [False] * 8 + [True] * 4


def test_a_compiled_function_raises_at_its_call():
    @torch.compile(backend="openxla")
    def loss(table, ids):
        return F.cross_entropy(F.embedding(ids[:-1], table), ids[1:])

    table = _floats(4, 4)
    loss(table, torch.tensor([0, 3, 1]).to(XLA))
    assert not _C.has_late_checks()
    with pytest.raises(IndexError, match=r"outside \[0, 4\)[^\n]*$"):
        loss(table, torch.tensor([0, 3, 4]).to(XLA))


def test_a_replay_checks_the_values_that_it_finds():
    ids, table, graph = torch.tensor([1]).to(XLA), _floats(3, 2), torch.xla.XLAGraph()
    with torch.xla.graph(graph):
        rows = table[ids]
    ids.copy_(torch.tensor([3]))
    with pytest.raises(IndexError):
        graph.replay()
        rows.cpu()


@pytest.mark.parametrize("factor", [torch.linalg.cholesky, torch.linalg.inv])
def test_linear_algebra_raises_at_the_call(execution, factor):
    for _ in range(2):
        factor(torch.eye(3).to(XLA))
        xla.sync()
    with pytest.raises(torch.linalg.LinAlgError):
        factor(torch.ones(3, 3).to(XLA))


def test_integer_division_by_a_tensor():
    x = torch.tensor([4, 6]).to(XLA)
    assert (x // (x - 3)).tolist() == [4, 2]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x // (x - 4)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b * 3,
    lambda a, b: a * b,
    lambda a, b: -a.abs(),
    lambda a, b: a // 3,
    lambda a, b: a.div(2, rounding_mode="trunc"),
    lambda a, b: a % 5,
    lambda a, b: a % -4,
    lambda a, b: a.clamp(min=-1).minimum(b),
    lambda a, b: a.cumsum(0),
    lambda a, b: a + b.sum(),
    lambda a, b: torch.where(a > b, a, -100),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: a.clone().index_fill_(0, b[:1] % 4, 7),
    lambda a, b: (a * 90).to(torch.int8).long(),
    lambda a, b: (a * 2**62) * 2,
    lambda a, b: a.sort().indices + a.argmax(),
    lambda a, b: a.view(torch.int32)[1::2].long(),
]


def test_bounds_never_let_a_bad_index_through_or_stop_a_good_one():
    """Nothing is compiled, since each result is dropped."""
    rng, logits = random.Random(0), torch.ones(4, 8)

    def raises(steps, logits, a, b):
        for step in steps:
            a, b = step(a, b), a
        try:
            F.nll_loss(logits, a)
        except IndexError:
            return True
        return None if _C.has_late_checks() else False

    verdicts = []
    for _ in range(300):
        steps, operands = rng.choices(STEPS, k=rng.randint(1, 3)), torch.randint(4, (2, 4))
        expected = raises(steps, logits, *operands)
        verdicts.append(raises(steps, *to(XLA, [logits, *operands])))
        assert verdicts[-1] in (expected, None)
        if verdicts[-1] is None:
            _C.cut([], False)
    assert min(verdicts.count(True), verdicts.count(False)) > 60
