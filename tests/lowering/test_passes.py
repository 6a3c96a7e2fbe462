"""Each pass can be turned off by its name, and dumped."""

import pytest
import torch
from support import XLA, assert_like_eager, latest_program, run_python

from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.passes import pipeline
from torch_xlaplugin.debug import metrics

NAMES = [each.__name__ for each in pipeline.PASSES]


def recurrence(state, weight):
    for _ in range(40):
        state = (state @ weight.T).sin() * 0.5 + 1e-30
    return state


def run():
    assert_like_eager(recurrence, torch.ones(3, 4), torch.eye(4))


@pytest.mark.parametrize("name", [*NAMES, "all"])
def test_a_program_without_a_pass_still_runs(monkeypatch, name):
    monkeypatch.setenv("XLA_DISABLE_PASSES", name)
    run()
    assert ("stablehlo.while" in latest_program()) == (name not in ("roll_loops", "all"))


def test_the_disk_cache_tells_the_choice_of_passes_apart(monkeypatch):
    for names in "", " Roll-Loops, guard_rounding", "":
        monkeypatch.setenv("XLA_DISABLE_PASSES", names)
        executor.renew()
        run()
    assert metrics.counter_value("UncachedCompile") == 2


def test_an_unknown_name_is_an_error_at_the_start():
    program = "import torch_xlaplugin; torch_xlaplugin.device()"
    said = run_python(program, check=False, XLA_DISABLE_PASSES="loops").stderr
    assert "XLA_DISABLE_PASSES names 'loops', which is no pass" in said and "roll_loops" in said


def test_the_graph_is_dumped_before_and_after_each_pass(monkeypatch, tmp_path):
    run()  # A dump does not depend on the disk cache being empty.
    executor.renew()
    monkeypatch.setenv("XLA_DUMP_PASSES", str(tmp_path / "my dumps"))
    run()
    step, body = (
        {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.iterdir())}
        for folder in sorted((tmp_path / "my dumps").iterdir())
    )
    assert list(step) == ["input", *NAMES]
    assert step["input"].count("aten::sin") == 40
    assert step["roll_loops"].count("xla::loop") == 1
    assert "xla::round" in body["guard_rounding"] and "xla::round" not in body["roll_loops"]


def test_a_dump_folder_that_is_a_file_is_an_error_that_loses_nothing(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    x = torch.ones(3).to(XLA)
    with monkeypatch.context() as patch, pytest.raises(Exception, match=r"Not a directory.*file"):
        patch.setenv("XLA_DUMP_PASSES", str(tmp_path / "file"))
        x.add_(1).tolist()
    assert x.tolist() == [1, 1, 1]
