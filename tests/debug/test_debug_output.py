"""PT_XLA_DEBUG, graph dumps, the recompile warning, and questions that run nothing."""

import re
import sys
import warnings

import pytest
import torch
from support import XLA, run_python, samples
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._base import events
from torch_xlaplugin._debug import output
from torch_xlaplugin.debug import profiler as xp


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


@pytest.fixture
def configure(monkeypatch):
    """Follows some settings, in a process that has compiled nothing."""
    installed = []

    def apply(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        installed.extend(output.install())

    yield apply
    for listener in installed:
        events.unsubscribe(listener)


def ones(*shape):
    return torch.ones(shape).to(XLA)


def test_nothing_listens_by_default():
    assert not events.listeners


@pytest.mark.parametrize(
    ("settings", "executions"),
    [({"PT_XLA_DEBUG": 1}, 2), ({"PT_XLA_DEBUG_LEVEL": 2}, 2), ({"PT_XLA_DEBUG_LEVEL": 1}, 0)],
)
def test_blocks_give_cause_graph_and_frames(configure, capsys, settings, executions):
    configure(**settings)
    kept = []
    for _ in range(2):
        kept.append(ones(3) + ones(3))
        xla.sync()
    printed = capsys.readouterr().err
    assert printed.count("Compilation Cause\nCompilation Analysis:   user mark_step\n") == 1
    assert printed.count("Execution Cause") == executions
    assert len(set(re.findall(r"Graph Hash: ([0-9a-f]{32})\n", printed))) == 1
    assert "Number of Graph Inputs: 2\n" in printed
    assert "Number of Graph Outputs: 1\n" in printed
    assert f"test_blocks_give_cause_graph_and_frames ({here(-7)})" in printed


def test_a_read_is_named_as_the_cause(configure, capsys):
    configure(PT_XLA_DEBUG=1)
    (ones(1) + ones(1)).item()
    assert "trying to access tensor value before mark_step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "difference"),
    [
        (lambda n: ones(8, 127 + n).sin(), "input 0 changed from [8, 127] to [8, 128], first used"),
        (lambda n: ones(4) * (2.5 + n), "a number in aten::mul changed from 2.5 to 3.5, at"),
        (lambda n: ones(4, 4).cumsum(n), "a call changed from aten::cumsum(float32[4, 4], 0"),
        (lambda n: torch.zeros(2 + n, device=XLA).sin(), "changed from float32[2] to float32[3]"),
        (lambda n: (torch.tan if n else torch.exp)(ones(2).sin().cos().neg()), "is aten::tan at"),
        (lambda n: [y := ones(2).sin(), y.cos()][1 - n :], "is now kept in a tensor"),
    ],
)
def test_a_recompile_says_what_differs(configure, capsys, function, difference):
    configure(PT_XLA_DEBUG_LEVEL=1)
    for n in range(2):
        _kept = function(n)
        xla.sync()
    [line] = re.findall(r"Nearest Earlier Graph\n(.*)", capsys.readouterr().err)
    assert difference in line
    assert f"{__file__}:{function.__code__.co_firstlineno}" in line


def test_a_loop_of_recompiles_gets_one_warning(configure, static_shapes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(1, 15):
            _kept = ones(n).neg()
            xla.sync()
    [warning] = caught
    assert f"{warning.filename}:{warning.lineno}" == here(-2)
    assert f"input 0 changed from [10] to [11], first used at {here(-4)}" in str(warning.message)


@pytest.mark.parametrize(
    ("form", "mark"),
    [
        ("text", "%0: float32[3] = aten::sin(%input0)"),
        ("HLO", "HloModule"),
        ("stablehlo", "stablehlo.sine"),
        ("dot", "input0 -> node0"),
    ],
)
def test_each_new_graph_is_dumped(configure, tmp_path, monkeypatch, form, mark):
    monkeypatch.setenv("HOME", str(tmp_path))
    configure(XLA_SAVE_TENSORS_FILE="~/new folder/graphs", XLA_SAVE_TENSORS_FMT=form)
    for _ in range(2):
        with xp.Trace('a "b"\nINJECTED\\'):
            _kept = ones(3).sin()
        xla.sync()
    dump = (tmp_path / "new folder/graphs").read_text()
    assert dump.count(mark) == 1
    assert "\nINJECTED" not in dump
    if form == "dot":
        assert r'in a \"b\"\\nINJECTED\\"];' in dump


def test_backward_has_the_line_and_scopes_of_its_forward(configure, capsys):
    configure(XLA_SAVE_TENSORS_FILE="stdout")
    x = ones(3).requires_grad_()
    with xp.Trace("outer"), xp.Trace("inner"):
        y = x.sin()
    z = checkpoint(lambda t: t.exp().tanh(), y, use_reentrant=False)
    z.sum().backward()
    xla.sync()
    dump = capsys.readouterr().out
    assert re.search(rf"aten::cos\(.*backward of {here(-5)} in outer/inner\n", dump)
    assert re.search(rf"aten::tanh_backward\(.*backward of {here(-5)}\n", dump)
    assert re.findall(r"aten::exp\(.*node\d+, (.*)", dump) == [here(-6)] * 2


@pytest.mark.cpu
def test_metrics_are_written_at_each_step(configure, tmp_path):
    configure(XLA_METRICS_FILE=tmp_path / "metrics")
    xla.sync()
    xla.sync()
    assert "[MetricsData; step=2]\nCounter: MarkStep\n  Value: 2" in (
        (tmp_path / "metrics").read_text()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"XLA_SAVE_TENSORS_FILE": "x", "XLA_SAVE_TENSORS_FMT": "svg"}, "text, hlo, stablehlo"),
        ({"XLA_SAVE_TENSORS_FILE": f"{__file__}/x"}, "XLA_SAVE_TENSORS_FILE=.*cannot be written"),
        ({"XLA_METRICS_FILE": f"{__file__}/x"}, "XLA_METRICS_FILE=.*cannot be written"),
        ({"PT_XLA_DEBUG_LEVEL": "loud"}, "not a whole number"),
    ],
)
def test_a_bad_setting_is_reported_once_and_training_goes_on(configure, capsys, settings, message):
    configure(**settings)
    for n in (1, 2):
        total = ones(n).sum()
        xla.sync()
        assert total.item() == n
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def test_settings_are_read_at_import_and_xla_dumps_work(tmp_path):
    program = "import torch, torch_xlaplugin; torch.ones(1).to('xla').sin().item()"
    run = run_python(program, PT_XLA_DEBUG="1", XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    digest = re.search(r"Graph Hash: (\w{8})", run.stderr)[1]
    assert list(tmp_path.glob(f"*jit_step_{digest}*after_optimizations.txt"))


def test_get_stablehlo_runs_nothing():
    x = ones(2, 2)
    product, other = x @ x, x.cos()
    text = xm.get_stablehlo([product, x])
    assert "stablehlo.dot_general" in text
    assert "stablehlo.cosine" not in text
    assert "stablehlo.cosine" in xm.get_stablehlo()
    assert "tensor<5xf32>" in xm.get_stablehlo(ones(5))
    assert samples("ExecuteTime") == 0
    assert (product.tolist(), other.shape) == ([[2, 2], [2, 2]], (2, 2))
    with pytest.raises(ValueError, match="takes xla tensors, but got one on cpu"):
        xm.get_stablehlo([torch.ones(1)])


def test_memory_info_follows_tensors():
    torch.xla.reset_peak_memory_stats()
    before = xm.get_memory_info(XLA)
    _kept = ones(1 << 22)
    after = xm.get_memory_info()
    assert after["bytes_used"] - before["bytes_used"] >= 15 << 20
    assert after["bytes_used"] <= after["peak_bytes_used"] <= after["bytes_limit"]
    assert after["kb_free"] < before["kb_free"] <= after["kb_total"]
