import json
import subprocess
import sys
from pathlib import Path

from torch_xlaplugin import runtime


def test_the_benchmark_checks_values_and_reports_every_figure(tmp_path):
    workload = "decoder_decode"
    command = [sys.executable, "-m", "benchmarks", "--workloads", workload, "--rounds", "2"]
    command += ["--contenders", "eager", "lazy", "--seconds", "0.01"]
    command += ["--json", tmp_path / "all.json", "--host", runtime.device_type().lower()]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    lazy = json.loads((tmp_path / "all.json").read_text())[workload]["lazy"]
    assert lazy["agrees"]
    parts = ("step_ms", "record_ms", "dispatch_ms", "device_ms", "first_step_s", "peak_mb")
    assert all(lazy[part] > 0 for part in parts)
