"""The benchmark's method, as docs/reference/benchmarks.md states it."""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from support import samples

from torch_xlaplugin import runtime
from torch_xlaplugin._executor import flight

ROOT = Path(__file__).parents[2]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    import benchmarks.__main__
    import benchmarks.worker

    return benchmarks


def measured(benchmarks, times, checks):
    """With workers that give the next of their `times` at each turn. Also, the order of turns."""
    turns = []

    @contextlib.contextmanager
    def started(workload, name, options):
        def take_turn(steps):
            turns.append(name)
            return {"step": times[name].pop(0), "peak_mb": 1}

        yield mock.Mock(answer=lambda: {"check": checks[name]}, time=take_turn)

    options = argparse.Namespace(contenders=list(times), rounds=3, seconds=1)
    with mock.patch.object(benchmarks.__main__, "started", started):
        return benchmarks.__main__.measure("mlp", options), turns


def test_contenders_take_turns_and_are_compared_within_a_round(benchmarks):
    # The first turn only sizes the others. The machine then slows down, and one turn is disturbed.
    times = {"eager": [1, 10, 20, 40], "lazy": [1, 5, 100, 20]}
    summary, turns = measured(benchmarks, times, {"eager": 1.0, "lazy": 1.001})
    assert turns == ["eager", "lazy"] * 4
    assert summary["lazy"]["step_ms"] == summary["eager"]["step_ms"] == 20
    assert summary["lazy"]["speedup"] == 2
    assert summary["lazy"]["agrees"]


@pytest.mark.parametrize("loss", [1.003, float("nan")])
def test_a_contender_with_another_loss_gets_no_speedup(benchmarks, loss):
    summary, _ = measured(
        benchmarks, {"eager": [9] * 4, "lazy": [1] * 4}, {"eager": 1, "lazy": loss}
    )
    figures = summary["lazy"] | {"first_step_s": 0, "third_step_s": 0, "cold_peak_mb": 0}
    assert "| wrong loss |" in benchmarks.report.rows("mlp", {"lazy": figures})


def test_the_conclusion_has_the_geometric_mean_and_the_worst_case(benchmarks):
    speeds = {"a": {"inductor": 2, "lazy": 16}, "b": {"inductor": 4, "lazy": 2}}
    results = {key: {n: {"speedup": x} for n, x in row.items()} for key, row in speeds.items()}
    text = benchmarks.report.conclusion(results)
    assert text.endswith("\nlazy against inductor: 2.00, and 0.50 on b")


def test_the_clock_covers_every_step_to_the_end_of_its_run(benchmarks, monkeypatch):
    worker, retire = benchmarks.worker, flight.Flight._retire
    trainer = worker.Trainer("decoder_decode", worker.Xla("torch_xlaplugin"), None)
    trainer.time(3)
    compiles, runs = samples("CompileTime"), samples("ExecuteTime")
    # A device that takes at least this long for a run.
    monkeypatch.setattr(flight.Flight, "_retire", lambda *run: time.sleep(0.2) or retire(*run))
    assert trainer.time(2)["step"] >= 200
    assert (samples("CompileTime"), samples("ExecuteTime")) == (compiles, runs + 2)


@pytest.mark.sweep
def test_the_command_starts_from_an_empty_cache_and_checks_the_loss(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", str(tmp_path / "users"))
    command = [sys.executable, "-m", "benchmarks", "--workloads", "decoder_decode", "--rounds", "2"]
    command += ["--contenders", "eager", "lazy", "--seconds", "0.01"]
    command += ["--json", tmp_path / "all.json", "--host", runtime.device_type().lower()]
    subprocess.run(command, cwd=ROOT, check=True)
    eager, lazy = json.loads((tmp_path / "all.json").read_text())["decoder_decode"].values()
    assert lazy["check"] == pytest.approx(eager["check"], rel=2e-3) and lazy["agrees"]
    assert not (tmp_path / "users").exists()


def test_a_job_counts_only_if_its_result_is_eagers(benchmarks, monkeypatch):
    from benchmarks import jobs

    turns = iter([[2, 1.0], [1, 1.0], [8, 1.0], [4, 1.0], [1, 1.0], [9, 1.0], [1, 1.0], [1, 1.1]])
    monkeypatch.setattr(jobs, "in_a_new_process", lambda name, device: [*next(turns), 1e3])
    assert jobs.row("ragged", 3).endswith("| 2.00 | 4.00 | 2.00 | 1,000 / 1,000 |")
    with pytest.raises(SystemExit, match="is not eager's"):
        jobs.row("ragged", 1)


@pytest.mark.sweep
def test_plans_are_set_beside_those_of_their_twins():
    command = [sys.executable, "-m", "benchmarks.plans", "demo", "patterns", "decoding"]
    table = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "not run" in table and table.count(" / ") == 1 + 3 * 5 and "MISSED" not in table
