import pytest
import torch
from support import run_python

from torch_xlaplugin._base import threads


@pytest.mark.parametrize(
    ("files", "of_torch", "expected"),
    [
        ({}, 6, 6),
        ({}, 64, 8),
        ({"cpu.max": "max 100000\n"}, 6, 6),
        ({"cpu.max": "250000 100000\n"}, 6, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6, 6),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6, 1),
    ],
)
def test_the_least_limit_holds(files, of_torch, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(torch, "get_num_threads", lambda: of_torch)
    assert threads.count.__wrapped__() == expected


def test_xla_takes_as_many_threads_as_torch_was_given():
    program = """
        import os, pathlib, torch, torch_xlaplugin
        torch.set_num_threads(1)
        assert torch.ones(2, device="xla").sum().item() == 2
        names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        print(sum("XLAEigen" in name for name in names), os.environ.get("PJRT_NPROC"))
    """
    assert run_python(program, PJRT_NPROC="", OMP_NUM_THREADS="2").stdout == "1 None\n"
