import pytest
import torch
import torch.nn.functional as F
from support import XLA, assert_close, run_python, samples, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin
from torch_xlaplugin import experimental
from torch_xlaplugin.debug import metrics


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def stack(depth):
    layers = (m for _ in range(depth) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()))
    return nn.Sequential(*layers)


def train(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
        torch_xlaplugin.sync()


@pytest.mark.parametrize("backend", ["openxla", "inductor"])
def test_training_matches_eager_in_one_program_a_step(backend):
    reference, net = twins(stack(2))
    batches = torch.randn(3, 5, 6)
    train(torch.compile(net, backend=backend, fullgraph=True), [b.to(XLA) for b in batches])
    assert metrics.counter_value("ExecuteComputation") == 3
    assert metrics.counter_value("xla::region") == 6
    train(reference, batches)
    assert_close(net.state_dict(), reference.state_dict())


def test_the_node_count_does_not_grow_with_the_region():
    def nodes(depth):
        train(torch.compile(stack(depth).to(XLA)), [torch.ones(5, 6, device=XLA)])
        return metrics.metric_data("TensorsGraphSize")[2][-1][1]

    assert nodes(1) == nodes(3)


@pytest.mark.parametrize("training", [False, True])
def test_common_layers_stay_inside_the_region(training):
    layers = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(2)),
        *(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), nn.RMSNorm(4)),
    )
    reference, net = twins(layers.train(training))
    x = torch.randn(3, 2, 6, 6)
    for model, batch in ((torch.compile(net), x.to(XLA)), (reference, x)):
        model(batch).sin().sum().backward()
    assert_close(net[0].weight.grad, reference[0].weight.grad, rtol=1e-3, atol=1e-4)
    assert metrics.counter_value("xla::region") == 2
    assert metrics.executed_fallback_ops() == []


def test_channels_last():
    reference, net = twins(nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten()))
    x = torch.randn(2, 2, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_close(torch.compile(net)(x.to(XLA)), reference(x))


def test_outputs_alias_and_inputs_change_as_in_eager():
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return z, z.t()[1:], y[0]

    def run(function, device):
        x, y = (torch.arange(6.0).view(3, 2).to(device) for _ in range(2))
        z, part, row = function(x, y)
        part.add_(100)
        row.zero_()
        return x, y, z, part

    assert_close(run(torch.compile(function), XLA), run(function, "cpu"))


def test_each_call_and_each_operator_draws_fresh_numbers():
    draw = torch.compile(lambda x: (F.dropout(x), F.dropout(x)))

    def masks():
        torch.manual_seed(3)
        return [tuple(m.tolist()) for _ in range(3) for m in draw(torch.ones(64, device=XLA))]

    assert len(set(masks())) == 6
    assert masks() == masks()


def test_graph_breaks_reads_and_fallbacks_keep_their_values():
    @torch.library.custom_op("compile_test::halve", mutates_args=(), device_types="cpu")
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)

    def function(x):
        y = halve(x.sin()) + torch.tensor(2.0)
        return y.cos() if y.sum() > 0 else y

    x = torch.randn(4)
    assert_close(torch.compile(function)(x.to(XLA)), function(x))
    assert metrics.executed_fallback_ops() == ["compile_test::halve"]


def test_a_whole_training_step_compiles_with_its_sync():
    def make_step(net):
        optimizer = torch.optim.AdamW(net.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = net(x)[x > 0].square().mean()
            loss.backward()
            optimizer.step()
            torch_xlaplugin.sync()
            return loss.item()

        return step

    reference, net = twins(nn.Linear(3, 3))
    expected, actual, x = make_step(reference), torch.compile(make_step(net)), torch.randn(4, 3)
    for _ in range(3):
        assert actual(x.to(XLA)) == pytest.approx(expected(x), rel=1e-5)


@pytest.mark.cpu
def test_autocast():
    reference, net = twins(nn.Linear(6, 4))
    x = torch.randn(5, 6)
    with torch.autocast("xla", torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        assert_close(torch.compile(net)(x.to(XLA)), reference(x))


def test_changing_batch_sizes():
    reference, net = twins(stack(1))
    batches = [torch.randn(size, 6) for size in (4, 7, 9, 7)]
    train(torch.compile(net), [batch.to(XLA) for batch in batches])
    train(reference, batches)
    assert_close(net.state_dict(), reference.state_dict())


def test_a_changing_python_number_stops_compiling():
    function = torch.compile(lambda x, place, scale: x[place] * scale)
    x, counts = torch.arange(12.0).view(6, 2), []
    for place in range(6):
        assert_close(function(x.to(XLA), place, place / 3), x[place] * (place / 3))
        counts.append(samples("CompileTime"))
    assert counts[-1] == counts[3]


def test_an_index_out_of_range_still_raises():
    look_up = torch.compile(lambda table, index: table[index] + 1)
    with pytest.raises(IndexError, match=r"outside \[-3, 3\)"):
        look_up(torch.ones(3, device=XLA), torch.tensor([3], device=XLA)).cpu()


def test_the_list_of_backends_has_openxla():
    assert {"inductor", "openxla"} <= set(torch.compiler.list_backends())


def test_openxla_needs_no_compat_package():
    run_python("""
        import sys
        sys.modules["torch_xla"] = None
        import torch, torch_xlaplugin
        double = torch.compile(lambda x: x * 2, backend="openxla")
        assert double(torch.ones(1, device="xla")).item() == 2
    """)


@pytest.fixture
def eager_mode():
    with experimental.eager_mode_context(True):
        yield


def test_eager_mode_runs_each_operator_and_compile_gathers_them(eager_mode):
    def function(x):
        return (x + 1).tanh() * 3

    x = torch.ones(3).to(XLA)
    expected = function(x)
    assert metrics.counter_value("ExecuteComputation") == 3
    actual = torch_xlaplugin.compile(function)(x)
    assert metrics.counter_value("ExecuteComputation") == 4
    assert experimental.is_eager_mode()
    assert_close(actual, expected)


def test_full_graph_refuses_a_read_inside():
    @torch_xlaplugin.compile(full_graph=True, name="reader")
    def function(x):
        return x * (x + 1).item()

    with pytest.raises(RuntimeError, match=r"reader.*full_graph"):
        function(torch.ones(1, device=XLA))


def test_max_different_graphs_bounds_the_shapes():
    function = torch_xlaplugin.compile(torch.sin, max_different_graphs=2)
    for size in (1, 2, 1):
        function(torch.ones(size).to(XLA))
    with pytest.raises(RuntimeError, match="3 different graphs"):
        function(torch.ones(3).to(XLA))


@pytest.mark.parametrize("backend", ["openxla", "inductor"])
def test_checkpointed_dropout_has_one_mask_for_both_passes(backend):
    def block(x):
        return F.dropout(F.dropout(x * 1, 0.3), 0.4)

    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend=backend)
    results = []
    for _ in range(2):
        x = torch.ones(256, device=XLA, requires_grad=True)
        results.append(compiled(x))
        results[-1].sum().backward()
        assert_close(x.grad, results[-1])
    assert not torch.equal(*results)


@pytest.mark.usefixtures("execution")
def test_an_operator_with_no_meta_kernel_can_be_traced():
    host, cell = twins(nn.GRUCell(4, 6))
    x = torch.randn(3, 4)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: cell(x, cell(x)), fullgraph=True)
    compiled(x.to(XLA)).sum().backward()
    host(x, host(x)).sum().backward()
    assert_close(cell.weight_hh.grad, host.weight_hh.grad)
