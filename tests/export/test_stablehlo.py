import collections
import copy
import dataclasses
import re

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from exporting import Wrapped, converted
from support import XLA, assert_close, samples, to
from torch import nn
from torch._higher_order_ops import while_loop

import torch_xlaplugin
from torch_xlaplugin import stablehlo
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES
from torch_xlaplugin.stablehlo import StableHLOExportOptions, StableHLOGraphModule

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: torch.Tensor
    label: torch.Tensor


torch.export.register_dataclass(Box, serialized_type_name="test_stablehlo.Box")


@pytest.fixture
def reloaded(tmp_path):
    def reload(program):
        program.save(tmp_path)
        return StableHLOGraphModule.load(tmp_path)

    return reload


def assert_exports(function, *args, **tolerances):
    program = converted(function, *args)
    assert_close(program(*args), function(*args), **tolerances)
    return program


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.tied = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.total = nn.Buffer(torch.zeros(4), persistent=False)
        self.table = torch.arange(4.0)

    def forward(self, x):
        x = self.tied(self.norm(self.first(x)).relu_()) * self.table
        x = x + torch.tensor([1.0, 2, 3, 4], device=x.device)
        self.total[1:] += x[0, 1:].detach()
        return x + self.total + self.norm.running_var + self.norm.num_batches_tracked


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_weights_are_copied_and_changed_buffers_carry_over(reloaded, device):
    model, x = Stateful(), torch.randn(3, 4)
    source = copy.deepcopy(model).to(device)
    source.table = source.table.to(device)
    program = converted(source, x.to(device))
    nn.init.zeros_(source.first.weight)
    assert_close([program(x), program(x.to(XLA))], [model(x), model(x)])
    assert_close(reloaded(program)(x), model(x))


def test_a_call_joins_the_step_and_compiles_once():
    model = nn.Linear(4, 2)
    program = converted(model, torch.randn(3, 4))
    for _ in range(3):
        x = torch.randn(3, 4)
        y = program.evaluate("forward", (x.to(XLA) + 1,)) * 2
        assert (y.device, y.requires_grad) == (XLA, False)
        assert_close(y, model(x + 1) * 2)
    assert (samples("CompileTime"), samples("ExecuteTime")) == (1, 3)


def test_the_program_is_pure_stablehlo_with_no_paths():
    def function(image, weight, q, a):
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        # These strides are the CPU kernel's, and not the device's.
        attended = attended.transpose(1, 2).contiguous().view(2, 256, -1)
        solved = torch.linalg.solve(a @ a.T + torch.eye(4), a), torch.linalg.cholesky(a @ a.T + 1)
        return F.conv2d(image, weight), attended, solved, F.gelu(a).topk(2)

    shapes = (8, 32, 16, 16), (32, 32, 3, 3), (2, 2, 256, 16), (4, 4)
    program = assert_exports(function, *map(torch.randn, shapes), atol=1e-4, rtol=1e-4)
    text, bytecode = program.get_stablehlo_text(), program.get_stablehlo_bytecode("forward")
    assert "stablehlo.convolution" in text and "custom_call" not in text and str(program) == text
    assert bytecode.startswith(b"ML\xefR") and b"StableHLO_v1.13.0" in bytecode
    assert b".py" not in bytecode
    with pytest.raises(ValueError, match="one method, 'forward'"):
        program.get_stablehlo_text("backward")


def test_pytrees_and_keywords(reloaded):
    def function(pair, box, scale, *, extra, mode):
        total = pair.first * scale + box.content + extra["b"][0]
        return {"box": Box(total, box.label), 3: [Pair(total.max(0), None), (mode, -torch.inf)]}

    x, y = torch.randn(2, 3), torch.randn(3)
    args = Pair(x, y), Box(y * 2, x * 2), 2.0
    program = converted(function, *args, extra={"a": x * 3, "b": [y * 3]}, mode="fast")
    kwargs = {"mode": "fast", "extra": {"b": [y + 1], "a": x}}
    expected = function(*args, **kwargs)
    own, loaded = program(*args, **kwargs), reloaded(program)(*args, **kwargs)
    assert isinstance(own["box"], Box) and isinstance(own[3][0], Pair)
    for result in own, loaded:
        assert_close(result["box"].content, expected["box"].content)
        assert_close(result[3][0].first.indices, expected[3][0].first.indices)
        assert (result[3][0].second, result[3][1]) == (None, ("fast", -torch.inf))


def test_every_dtype_keeps_its_bits(reloaded):
    bits = torch.randint(1, 100, (2, 16), dtype=torch.uint8)
    values = [(bits % 2 if dtype == torch.bool else bits).view(dtype) for dtype in JAX_DTYPES]
    values += [torch.empty(0, 3), torch.tensor(2**62 + 1)]
    model = Wrapped(lambda xs: ([x.clone() for x in xs], [b.clone() for b in model.buffers()]))
    for index, value in enumerate(values):
        model.register_buffer(f"value{index}", value.clone())
    for results in reloaded(converted(model, values))(values):
        for result, value in zip(to("cpu", results), values, strict=True):
            assert (result.dtype, result.shape) == (value.dtype, value.shape)
            assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (result, value)))


def test_an_autocast_region_keeps_its_dtypes_whatever_the_callers_are():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = x @ x
        with torch.no_grad():
            return narrow, x @ x

    x = torch.randn(4, 4)
    exported = torch.export.export(Wrapped(function), (x,))
    with torch.autocast("xla", torch.float16), torch.autocast("cpu", torch.float16):
        actual = stablehlo.exported_program_to_stablehlo(exported)(x)
    assert_close(actual, function(x))


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_changed_input_is_written_back(device):
    program = converted(lambda x, y: x[0].add_(y).sum(), torch.zeros(2, 2), torch.zeros(2))
    x = torch.ones(2, 2, device=device)
    assert program(x, torch.tensor([1.0, 2.0])).item() == 5
    assert x.tolist() == [[2, 3], [1, 1]]


def test_random_numbers_are_new_at_each_call_and_follow_the_seed():
    x = torch.ones(4000)
    program = converted(lambda x: (F.dropout(x, 0.25), torch.rand(4000), torch.rand(4000)), x)
    torch.manual_seed(1)
    first, second = to("cpu", [program(x), program(x)])
    assert (first[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.stack([*first, *second]).corrcoef().triu(1).abs().max() < 0.07
    torch.manual_seed(1)
    assert_close(program(x), first)


def test_run_time_checks_survive(reloaded):
    def function(table, ids):
        return torch.linalg.inv(F.embedding(ids, table))

    table = torch.eye(3)[:, :2].contiguous()
    program = reloaded(converted(function, table, torch.tensor([0, 1])))
    assert program(table, torch.tensor([1, 0])).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(IndexError, match=r"aten::embedding got an index outside \[0, 3\)"):
        program(table, torch.tensor([0, 3])).cpu()
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        program(table, torch.tensor([0, 0])).cpu()


def test_cond_runs_and_checks_only_the_branch_that_is_taken():
    def function(x, at):
        return torch.cond(x.sum() > 0, lambda: x[at] + torch.ones(1), lambda: x[:1] * 2)

    x, outside = torch.tensor([1.0, 2.0]), torch.tensor([5])
    program = assert_exports(function, x, torch.tensor([1]))
    assert program(-x, outside).tolist() == [-2]
    with pytest.raises(IndexError, match=r"in which aten::index got an index outside"):
        program(x, outside).cpu()


def test_while_loop_turns_as_often_as_the_data_says():
    def function(count, table):
        def turn(i, total, noise):
            shifted = torch.cat([noise[1:], torch.rand(1)])
            return i + 1, total + table.index_select(0, i), shifted

        start = torch.zeros(1, dtype=torch.int64), torch.zeros(1), torch.zeros(3)
        return while_loop(lambda i, *_: i.sum() < count, turn, start)[1:]

    table = torch.tensor([1.0, 10.0, 100.0])
    program = converted(function, torch.tensor(1), table)
    results = [to("cpu", program(torch.tensor(count), table)) for count in range(4)]
    assert [total.item() for total, _ in results] == [0, 1, 11, 111]
    assert len(results[3][1].unique()) == 3
    with pytest.raises(IndexError, match="aten::index_select"):
        program(torch.tensor(2**62), table)[0].cpu()


def test_call_jax_is_exported_with_the_rest(reloaded):
    table = jnp.arange(3.0)
    x = torch.randn(3).to(XLA)
    program = converted(lambda x: torch_xlaplugin.call_jax(lambda a: a * table, (x + 1,)), x)
    assert_close(reloaded(program)(x), (x.cpu() + 1) * torch.arange(3.0))


def test_an_example_fixes_dynamic_shapes():
    model, batch = nn.Sequential(nn.Linear(4, 2), nn.Flatten(0)), torch.export.Dim("batch", max=8)
    exported = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: batch}])

    def fixed_at(x):
        options = StableHLOExportOptions(override_tracing_arguments=(x,))
        return stablehlo.exported_program_to_stablehlo(exported, options)

    x = torch.randn(5, 4)
    assert_close(fixed_at(x)(x), model(x))
    with pytest.raises((AssertionError, RuntimeError), match="<= 8"):
        fixed_at(torch.randn(9, 4))


@torch.library.custom_op("export_test::on_cpu", mutates_args=(), device_types="cpu")
def on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


on_cpu.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.nonzero(), r"aten.nonzero.default at .*py:\d+ .* needs a tensor's values"),
        (lambda x: x * x.sum().item(), "needs a tensor's values"),
        (on_cpu, "export_test.on_cpu.default .* only as a CPU fallback"),
        (torch.linalg.eigvalsh, "no operation for eigh"),
        (torch.linalg.qr, "no operation for .*Qr"),
        (lambda x: {(1, 2): x + 1}, re.escape("str or int keys, and one has (1, 2)")),
        (lambda x: x.as_strided((2,), (1,)) + 1, "as_strided, and .* only part of a storage"),
    ],
)
def test_what_stablehlo_cannot_hold_is_refused_by_name(function, message):
    pending = torch.ones(2, device=XLA) + 1
    with pytest.raises(NotImplementedError, match=message):
        converted(function, torch.randn(4, 3)[1:])
    assert pending.tolist() == [2, 2]


def test_a_change_to_a_shared_buffer_is_refused():
    model = Wrapped(lambda x: model.part.add_(x).sum() + model.whole)
    model.whole = nn.Buffer(torch.zeros(3))
    model.part = nn.Buffer(model.whole[1:])
    with pytest.raises(NotImplementedError, match="shares memory"):
        converted(model, torch.ones(2))


def test_inputs_that_were_traced_as_one_must_be_one():
    x = torch.ones(2)
    program = converted(lambda a, b: a * 2 - b, x, x)
    assert program(x, x).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"args\[0\] and args\[1\] were one tensor"):
        program(x, torch.zeros(2))


def test_a_module_is_not_an_exported_program():
    with pytest.raises(TypeError, match=r"torch\.export\.export.*but got Linear"):
        stablehlo.exported_program_to_stablehlo(nn.Linear(1, 1))


def test_a_call_with_other_arguments_is_refused():
    x = torch.ones(2, 3)
    program = converted(lambda xs, n, *, y: xs[0] * n + y, [x], 2, y=x)
    for args, kwargs, error, message in [
        (([x.T], 2), {"y": x}, ValueError, "args[0][0] in the shape [2, 3], but got [3, 2]"),
        (([x], 2), {"y": x.double()}, TypeError, "kwargs['y'] in float32, but got float64"),
        (([x], 3), {"y": x}, ValueError, "args[1] fixed at 2, but got 3"),
        (([x], 2, x), {}, TypeError, "a sequence of 2 as args, but got a sequence of 3"),
        (([x], 2), {"z": x}, TypeError, "the keys ['y'] as kwargs, but got the keys ['z']"),
        ((x, 2), {"y": x}, TypeError, "a sequence of 1 as args[0], but got Tensor"),
        (([x], 2), {"y": x.numpy()}, TypeError, "a tensor as kwargs['y'], but got ndarray"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            program(*args, **kwargs)
