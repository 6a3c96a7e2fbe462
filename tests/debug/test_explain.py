"""`explain` finds what is wrong with a script, and `info` what is wrong with an installation."""

import importlib.metadata
import io
import json
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import XLA, running, samples

import torch_xlaplugin as xla
from torch_xlaplugin.__main__ import main
from torch_xlaplugin._base import events
from torch_xlaplugin._debug import environment
from torch_xlaplugin._runtime import platforms
from torch_xlaplugin.debug import explain
from torch_xlaplugin.debug import profiler as xp

EXAMPLES = Path(__file__).parents[2] / "examples" / "slow"


def quietly(**options):
    return explain(file=io.StringIO(), **{"peak_flops": 1e12} | options)


def report_of(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "8"])
    with quietly() as explanation:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return explanation.report


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("item_mid_step", "host_read"),
        ("stray_mark_step", "stray_mark_step"),
        ("changing_shapes", "recompile"),
        ("cpu_fallback", "fallback"),
        ("slow_loader", "slow_input"),
    ],
)
def test_a_slow_example_gets_its_fault_as_the_top_finding(name, kind, monkeypatch):
    report = report_of(name, monkeypatch)
    lines = (EXAMPLES / f"{name}.py").read_text().splitlines()
    [fault] = [number for number, line in enumerate(lines, 1) if line.endswith("# The fault.")]
    top = report["findings"][0]
    assert (top["kind"], top["line"]) == (kind, f"{EXAMPLES / name}.py:{fault}")
    assert top["time_lost"] > 0
    assert len(report["steps"]) == 8


def test_a_healthy_script_gets_no_finding_and_its_time_adds_up(monkeypatch):
    report = report_of("healthy", monkeypatch)
    assert report["findings"] == []
    for step in report["steps"]:
        host = sum(step[p] for p in ("python", "compiling", "transfers", "fallbacks", "waiting"))
        assert host == pytest.approx(step["time"])
        assert step["device_busy"] + step["device_idle"] == pytest.approx(step["time"])
        assert [run["cause"] for run in step["runs"]] == ["mark_step"]


def test_programs_have_their_flops_and_memory():
    x = torch.ones(256, 256).to(XLA)
    with explain(file=io.StringIO()) as explanation:
        _kept = x @ x
        xla.sync()
    [program] = explanation.report["programs"]
    assert program["flops"] == pytest.approx(2 * 256**3, rel=0.01)
    assert program["peak_memory"] >= 2 * x.nbytes
    peak = explanation.report["peak"]["flops_per_second"]
    assert program["utilisation"] == pytest.approx(program["flops"] / program["time"] / peak)
    assert "33.6 MFLOP" in str(explanation)


def tick(x):
    x.add_(1).mul_(2)


def marked(x):
    tick(x)
    xla.sync()


def read_after_the_mark(x):
    marked(x)
    x.item()


def only_read(x):
    tick(x)
    x.item()


def marked_twice(x):
    tick(x)
    xla.sync()
    tick(x)
    xla.sync()


def in_step_trace(x):
    with xp.StepTrace("step"):
        marked(x)
        tick(x)


def logging(x):
    marked(x)
    time.sleep(0.05)


@pytest.mark.parametrize(
    ("step", "kinds"),
    [
        (marked, []),
        (read_after_the_mark, []),
        (only_read, []),
        (marked_twice, ["stray_mark_step"]),
        (in_step_trace, ["stray_mark_step"]),
        (logging, ["host_work"]),
    ],
)
def test_a_loop_needs_no_optimizer_to_have_steps(step, kinds):
    x = torch.zeros(1).to(XLA)
    with quietly() as explanation:
        for _ in range(6):
            step(x)
    found = [finding["kind"] for finding in explanation.report["findings"]]
    assert len(explanation.report["steps"]) == 6
    # An accelerator does lose time to a read after the step.
    assert found == kinds or (xla.runtime.device_type() != "CPU" and found == ["host_read"])


def test_an_asynchronous_read_is_not_time_of_the_loop():
    x = torch.zeros(1).to(XLA)
    with quietly() as explanation:
        for _ in range(6):
            tick(x)
            xla.core.xla_model.add_step_closure(torch.Tensor.item, (x + 1,), run_async=True)
            xla.sync(wait=True)
    assert explanation.report["findings"] == []
    assert sum(row["reads"] for row in explanation.report["host_reads"]) == 6


def test_evaluation_and_accumulation_are_not_stray_marks():
    weight = torch.ones(1).to(XLA).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with quietly() as explanation:
        for _ in range(2):
            for batch in range(8):
                (weight * 2).sum().backward()
                if batch % 2:
                    optimizer.step()
                xla.sync()
            for _ in range(4):
                _kept = weight.detach() * 3
                xla.sync()
    assert explanation.report["findings"] == []
    assert len(explanation.report["steps"]) == 24


@pytest.mark.parametrize("error", [ValueError("[bold]no\ndata"), KeyboardInterrupt()])
def test_a_block_that_fails_is_reported(error, tmp_path):
    with pytest.raises(type(error)), quietly(json=tmp_path / "a/report.json") as explanation:
        marked(torch.zeros(1).to(XLA))
        raise error
    assert json.loads((tmp_path / "a/report.json").read_text()) == explanation.report
    assert f"cut short by {type(error).__name__}" in str(explanation)
    assert len(explanation.report["steps"]) == 1
    assert not events.listeners


def test_the_command_runs_a_script_unchanged_and_reports_when_it_is_killed(tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "train.py").write_text(
        "import beside, os, sys, time, torch\n"
        "print(__name__, *sys.argv[1:])\n"
        "torch.ones(1).to('xla').neg().item()\n"
        f"os.kill(os.getpid(), {signal.SIGTERM})\n"
        "time.sleep(60)\n"
    )
    options = ["--json", tmp_path / "r.json", "--peak-flops", "1e12"]
    script = [tmp_path / "train.py", "--json", "theirs"]
    command = [sys.executable, "-m", "torch_xlaplugin", "explain", *options, *script]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (143, "__main__ --json theirs\n"), run.stderr
    assert "Host reads" in run.stderr
    [read] = json.loads((tmp_path / "r.json").read_text())["host_reads"]
    assert read["line"] == f"{tmp_path}/train.py:3"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script at missing.py"),
        (["--json", f"{__file__}/report.json", __file__], "File exists"),
        (["--peak-flops", "0", __file__], "positive number"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["explain", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.cpu
def test_info_names_versions_and_platform(capsys):
    main(["info"])
    facts = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if line)
    assert facts["torch"] == importlib.metadata.version("torch")
    assert facts["platform"] == xla.runtime.device_type()


JAX = {"jax": "0.10.2", "jaxlib": "0.10.2"}
CUDA = JAX | {"jax-cuda13-plugin": "0.10.2", "jax-cuda13-pjrt": "0.10.2"}


@pytest.mark.parametrize(
    ("versions", "driver", "parts"),
    [
        (JAX, None, []),
        (CUDA | {"nvidia-cuda-cupti": "13.0.85"}, "580.65.06", []),
        (JAX, "580.65.06", ["plugin"]),
        (CUDA | {"jax-cuda13-plugin": "0.9.0"}, "580.65.06", ["plugin"]),
        (CUDA, "550.54.15", ["driver"]),
        (CUDA | {"nvidia-cudnn-cu13": "9.24.0.43"}, None, []),  # As torch's CUDA build brings it.
        (CUDA, None, []),
        (CUDA | {"nvidia-cuda-cupti-cu12": "12.8.90"}, "580.65.06", ["CUPTI"]),
    ],
)
def test_mismatches_are_named(versions, driver, parts):
    assert [text.partition(":")[0] for text in environment.mismatches(versions, driver)] == parts


@pytest.mark.parametrize(
    ("wanted", "driver", "count"), [("cuda", None, 1), ("CPU", None, 0), ("CPU", "550.54.15", 0)]
)
def test_the_driver_matters_only_if_a_gpu_may_be_used(wanted, driver, count):
    assert len(list(environment.mismatches(CUDA, driver, platforms.named(wanted)))) == count


def test_a_read_on_another_thread_leaves_the_step_whole():
    done, index = torch.ones(1).to(XLA), torch.tensor([0]).to(XLA)
    _checked = done[index]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(done.item).result() == 1
    assert samples("ExecuteTime") == 0


def test_a_step_that_takes_longer_to_record_than_to_run_should_be_captured():
    x = torch.ones(1).to(XLA)

    def step():
        for _ in range(400):
            x.add_(1)
            for _ in range(20):  # Views cost only the host, which so outlasts a delayed run.
                x.view(1)

    def kinds(turn):
        with quietly() as explanation:
            for _ in range(8):
                turn()
                xla.sync()
        return [finding["kind"] for finding in explanation.report["findings"]]

    assert kinds(step) == ["host_bound"]
    with torch.xla.graph(graph := torch.xla.XLAGraph()):
        step()
    assert kinds(graph.replay) == []


def padded_tagging(steps=8):
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 96), torch.nn.Linear(96, 9)).to(XLA)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for length in range(41, 41 + steps):
        ids, tags = torch.randint(4096, (8, length)).to(XLA), torch.randint(-4, 9, (8, length))
        mask = (tags >= 0).to(XLA)
        F.cross_entropy(model(ids)[mask], tags[tags >= 0].to(XLA)).backward()
        optimizer.step()
        optimizer.zero_grad()
        xla.sync()


@pytest.mark.parametrize("execution", ["compile", pytest.param("auto", marks=pytest.mark.cpu)])
def test_each_size_that_varies_is_named_with_its_buckets_also_where_the_cpu_interprets(execution):
    with running(execution), quietly() as explanation:
        padded_tagging()
    report, line = explanation.report, f"{__file__}:{padded_tagging.__code__.co_firstlineno + 6}"
    lengths = next(row for row in report["sizes"] if row["size"] == "N in [8, N]")
    assert (lengths["line"], lengths["least"], lengths["greatest"]) == (line, 42, 48)
    assert min(lengths["buckets"]) >= 48 and 0 < lengths["padding"] < 1
    assert any(row["least"] > 100 for row in report["sizes"]) and report["recompiles"] == []
    assert "recompile" not in [finding["kind"] for finding in report["findings"]]
    assert ("an accelerator would compile about" in str(explanation)) == (execution == "auto")
