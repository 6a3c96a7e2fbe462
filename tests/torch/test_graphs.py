"""Captured graphs, which have to give what the same calls give when they are made again."""

import copy
import re
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin as xla
from torch_xlaplugin.amp import GradScaler, syncfree
from torch_xlaplugin.debug import metrics

pytestmark = pytest.mark.usefixtures("execution")


def captured(work):
    graph = torch.xla.XLAGraph()
    with torch.xla.graph(graph):
        result = work()
    return graph, result


def learn(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def batches(count):
    return [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(count)]


def on_device(batch):
    return [tensor.to("xla") for tensor in batch]


def test_a_capture_runs_nothing_and_each_replay_sees_the_present_values():
    x, total = torch.ones(3).to("xla"), torch.zeros(3).to("xla")
    graph, doubled = captured(lambda: total.add_(x) * 2)
    assert total.tolist() == [0, 0, 0]
    graph.replay()
    first = doubled.clone()
    x[1:] = 5
    graph.replay()
    graph.replay()
    assert (first.tolist(), doubled.tolist()) == ([2, 2, 2], [6, 22, 22])


def test_tensors_that_were_equal_or_empty_at_the_capture_stay_apart():
    x = torch.ones(2, 2).to("xla")
    twin, blank = x.clone(), torch.empty(2, 2, dtype=torch.long, device="xla")
    graph, result = captured(lambda: (x - twin + blank.T, x.clone()))
    twin.fill_(3)
    blank.copy_(torch.tensor([[1, 2], [3, 4]]))
    x.T.copy_(torch.tensor([[0.0, 10], [20, 30]]))
    graph.replay()
    assert [t.tolist() for t in result] == [[[-2, 20], [9, 31]], [[0, 20], [10, 30]]]


def test_a_graph_keeps_its_state_and_constants_alive():
    count = [torch.zeros(()).to("xla")]
    graph, (seen, constant) = captured(
        lambda: (count[0].add_(1) + 0, torch.tensor([1.0, 2]).to("xla"))
    )
    count.clear()
    for expected in 1, 2, 3:
        graph.replay()
        assert (seen.item(), constant.mul_(2).tolist()) == (expected, [2, 4])


def test_an_upload_from_pinned_memory_is_repeated():
    source = torch.zeros(2).pin_memory()
    graph, result = captured(lambda: source.to("xla", non_blocking=True) + 1)
    source.fill_(4)
    graph.replay()
    assert result.tolist() == [5, 5]


def test_an_output_can_be_sized_in_the_capture():
    x = torch.ones(3).to("xla")
    graph, result = captured(lambda: torch.add(x, 1, out=x.new_empty(0)).resize_(4)[:3])
    graph.replay()
    assert result.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"capturable": True}),
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.RMSprop, {"capturable": True}),
        (syncfree.SGD, {}),
    ],
)
def test_training_follows_eager_and_a_schedule(kind, options):
    host = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    model, data = copy.deepcopy(host).to("xla"), batches(7)
    ours = kind(model.parameters(), lr=torch.tensor(0.02).to("xla"), **options)
    theirs = getattr(torch.optim, kind.__name__)(host.parameters(), lr=0.02)
    inputs = on_device(data[0])
    assert_close(learn(model, ours, *inputs).cpu(), learn(host, theirs, *data[0]))
    graph, loss = captured(lambda: learn(model, ours, *inputs))
    for index, batch in enumerate(data):
        if index == 3:
            xla.sync(wait=True)
            metrics.clear_all()
        theirs.param_groups[0]["lr"] = rate = 0.02 / (1 + index)
        ours.param_groups[0]["lr"].copy_(torch.tensor(rate))
        for target, source in zip(inputs, batch, strict=True):
            target.copy_(source)
        graph.replay()
        assert_close(loss.cpu(), learn(host, theirs, *batch))
    assert metrics.metric_data("CompileTime") is None
    assert metrics.metric_data("ExecuteTime")[0] == 4
    assert_close(model.state_dict(), host.state_dict(), check_device=False)


def test_a_replay_is_compiled_and_calls_no_module_or_optimizer(execution):
    model, batch = nn.Linear(4, 3).to("xla"), on_device(batches(1)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    graph, _ = captured(lambda: learn(model, optimizer, *batch))
    graph.replay()
    xla.sync(wait=True)
    metrics.clear_all()
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    graph.replay()
    sys.setprofile(None)
    assert not [name for name in files if re.search("/torch/(nn|optim|autograd)/", name)]
    assert metrics.counter_value("InterpretedRun") == (1 if execution == "interpret" else None)


def test_random_numbers_advance_as_if_the_calls_were_made_again():
    x, own = torch.ones(64).to("xla").requires_grad_(), torch.Generator("xla")

    def draw():
        torch.rand(3, device="xla")  # Nobody holds it, but it takes its turn.
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        return (
            y.detach(),
            torch.autograd.grad(y.sum(), x)[0],
            torch.empty_like(x).normal_(generator=own),
        )

    def seeded(turn):
        torch.manual_seed(1)
        own.manual_seed(2)
        return [[t.cpu() for t in turn()] for _ in range(2)], torch.xla.get_rng_state()

    before = torch.xla.get_rng_state()
    graph, drawn = captured(draw)
    assert torch.equal(before, torch.xla.get_rng_state())
    (first, second), _ = expected = seeded(draw)
    assert not any(map(torch.equal, first, second))
    assert_close(seeded(lambda: graph.replay() or drawn), expected)


def test_a_scaler_skips_the_replays_that_overflow():
    model, x = nn.Linear(4, 3).to("xla"), torch.ones(2, 4).to("xla")
    optimizer, scaler = syncfree.AdamW(model.parameters()), GradScaler(init_scale=8.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("xla", torch.float16):
            scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    graph, _ = captured(step)
    for value, moves, scale in (1, True, 8), (torch.inf, False, 4), (1, True, 4):
        before = model.weight.tolist()
        x.fill_(value)
        graph.replay()
        assert (model.weight.tolist() != before, scaler.get_scale()) == (moves, scale)


def test_a_bad_index_in_a_replay_raises_and_keeps_the_weights():
    model, (x, y) = nn.Linear(4, 3).to("xla"), on_device(batches(1)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    graph, loss = captured(lambda: learn(model, optimizer, x, y))
    before = model.weight.tolist()
    _checked = x[y.clamp(0, 2)]  # An earlier check in the same step.
    y.fill_(7)
    with pytest.raises(IndexError, match=r"test_graphs\.py"):
        graph.replay() or loss.item()
    assert model.weight.tolist() == before
    y.fill_(1)
    graph.replay()
    assert model.weight.tolist() != before


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.nonzero, lambda x: bool(x.any()), print]
)
def test_a_read_names_its_line_and_leaves_no_capture(read):
    x, graph = torch.ones(3).to("xla"), torch.xla.XLAGraph()
    with pytest.raises(RuntimeError, match=r"test_graphs.py:\d+ needs the values"):  # noqa: SIM117
        with torch.xla.graph(graph):
            read(x.add_(1))
    assert not torch.xla.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("make", "warm_up", "message"),
    [
        (torch.optim.Adam, 1, "capturable=True"),
        (lambda p: torch.optim.SGD(p, momentum=0.9), 0, "Run a step before the capture"),
        (lambda p: torch.optim.SGD(p, lr=torch.tensor(0.1)), 1, "is a CPU tensor"),
    ],
)
def test_a_step_that_no_replay_could_repeat_is_refused(make, warm_up, message):
    model, batch = nn.Linear(4, 3).to("xla"), on_device(batches(1)[0])
    optimizer = make(model.parameters())
    for _ in range(warm_up):
        learn(model, optimizer, *batch)
    with pytest.raises(RuntimeError, match=message):
        captured(lambda: learn(model, optimizer, *batch))
    assert len(optimizer.state) == (2 if message == "capturable=True" else 0)


def test_other_misuse_is_refused():
    x = torch.ones(3).to("xla")
    graph, _ = captured(lambda: x + 1)
    for misuse, message in (
        (graph.capture_begin, "already has a capture"),
        (graph.capture_end, "has to follow"),
        (lambda: captured(graph.replay), "while another"),
        (lambda: captured(lambda: captured(list)), "already capturing"),
        (lambda: captured(lambda: torch.manual_seed(0)), "cannot be seeded"),
        (lambda: captured(lambda: x.resize_(9)), "cannot be resized"),
        (lambda: (x.resize_(9), graph.replay()), "has been resized"),
    ):
        with pytest.raises(RuntimeError, match=message):
            misuse()


def test_other_threads_go_on_during_a_capture():
    x, seen = torch.ones(2).to("xla"), []

    def work():
        x.add_(1)
        xla.sync()
        thread = threading.Thread(target=lambda: seen.append((x * 3).tolist()))
        thread.start()
        thread.join()

    captured(work)[0].replay()
    assert (seen, x.tolist()) == ([[3, 3]], [2, 2])


def test_a_dump_lists_the_operators_with_their_lines(tmp_path):
    x = torch.ones(2).to("xla")
    captured(x.exp_)[0].debug_dump(path := tmp_path / "a graph.txt")
    assert "aten::exp_" in path.read_text() and "test_graphs.py" in path.read_text()


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has no such class")
def test_torchs_own_graph():
    x, graph = torch.ones(2).to("xla"), torch.accelerator.Graph()
    with torch.Stream("xla"), graph:
        x.mul_(3)
    graph.replay()
    graph.replay()
    assert x.tolist() == [9, 9]
    graph.reset()
    with pytest.raises(RuntimeError, match="needs the values"), graph:
        x.tolist()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()
