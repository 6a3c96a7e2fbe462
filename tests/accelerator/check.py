"""`make gpu-check`: tries the package on this machine's GPU, and prints one table.

It uses the torch and JAX of the Python that runs it, and installs nothing. The checks come in the
order of what they tell, and a failure stops none of the later ones. Logs go to $OUT, or to build/.
With XLA_EMULATE=cuda it runs the same tests on the CPU.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]

# Seconds from the start, by which the tests must have ended, and by which everything must.
TESTS_END, END = 400, 525
SECONDS_TO_STOP = 5

# Each holds on any accelerator, but for the tests that have the mark `cpu`.
TESTS = {
    "CUDA's lowerings against eager": ["accelerator/test_cuda_lowerings.py"],
    "A sample of operators": ["conformance/test_op_db.py"],
    "Memory, uploads and failed steps": [
        "accelerator/test_memory.py",
        "accelerator/test_uploads.py",
        "executor/test_failed_steps.py",
        "executor/test_packed_buffers.py",
        "executor/test_steps.py",
    ],
    "Autocast, optimizers and torch.xla": [
        "torch/test_autocast.py",
        "torch/test_syncfree.py",
        "compat/test_grad_scaler.py",
        "torch/test_device_module.py",
        "torch/test_dlpack.py",
    ],
}

# Each workload with its baseline. The slowest to compile comes last.
BENCHMARKS = [
    ("mnist_amp", "eager"),
    ("bert_amp", "eager"),
    ("resnet18_infer", "eager"),
    ("bert_amp", "inductor"),
]

DESCRIBE = """
import json, jax, torch, torch_xlaplugin as xla
from torch_xlaplugin._runtime import client
name = torch.xla.get_device_name()
print(json.dumps({
    "text": f"{name}, torch {torch.__version__}, JAX {jax.__version__}, plugin {xla.__version__}",
    "platform": xla.runtime.device_type(),
    "is_emulated": client.platform().is_emulated,
    "has_baseline": torch.cuda.is_available(),
}))
"""

PASSED, FAILED, NO_TIME = "passed", "FAILED", "no time left"


class Row(NamedTuple):
    check: str
    result: str
    seconds: float
    details: str


class Outcome(NamedTuple):
    status: int | None  # None if it was stopped, or never started.
    seconds: float
    lines: list[str]

    @property
    def result(self):
        return {0: PASSED, None: NO_TIME}.get(self.status, FAILED)

    @property
    def last_line(self):
        return self.lines[-1] if self.lines else ""


class Check:
    def __init__(self, log, scratch):
        self.rows, self._log, self._scratch = [], log, Path(scratch)
        self._start = time.monotonic()
        paths = filter(None, [str(ROOT), str(ROOT / "compat"), os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {
            "PJRT_DEVICE": "CUDA",
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "XLA_PERSISTENT_CACHE_PATH": str(self._scratch / "cache"),
        }

    def run(self, arguments, until, **variables):
        """Runs Python, and stops it and all that it has started when the check is that old."""
        begun = time.monotonic()
        if (left := self._start + until - begun) <= 0:
            return Outcome(None, 0, [])
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self._environment | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(left)
            except subprocess.TimeoutExpired:
                status = None
                process.send_signal(signal.SIGINT)  # pytest then writes what it has found.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_STOP)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            text = output.read()
        print(f"$ python {' '.join(map(str, arguments))}\n{text}", file=self._log, flush=True)
        return Outcome(status, time.monotonic() - begun, text.strip().splitlines())

    def add(self, check, outcome, details, result=None):
        self.rows.append(Row(check, result or outcome.result, outcome.seconds, details))
        print(f"{check}: {self.rows[-1].result}", file=sys.stderr, flush=True)

    def start(self):
        """Describes the machine, or gives None if the device does not work."""
        outcome = self.run(["-c", DESCRIBE], TESTS_END)
        answers = [line for line in outcome.lines if line.startswith('{"text"')]
        machine = json.loads(answers[0]) if answers and outcome.status == 0 else None
        self.add("Build and start", outcome, machine["text"] if machine else outcome.last_line)
        return machine

    def demo(self):
        outcome = self.run(["examples/mnist_amp.py"], TESTS_END)
        self.add("The AMP demo", outcome, "; ".join(outcome.lines[-2:]))

    def tests(self, name, files):
        report = self._scratch / f"{len(self.rows)}.xml"
        # The tests wait mostly for compiles, and each process takes a gigabyte of the GPU.
        workers = min(len(os.sched_getaffinity(0)), 8)
        options = ["-q", "-m", "not cpu", "-n", workers, "--dist", "worksteal"]
        command = ["-m", "pytest", *options, "--junitxml", report, *(f"tests/{f}" for f in files)]
        startup = f"{self._environment['PYTHONPATH']}{os.pathsep}{ROOT / 'tests/startup'}"
        outcome = self.run(command, TESTS_END, OMP_NUM_THREADS="1", PYTHONPATH=startup)
        self.add(name, outcome, *summary(report, outcome))

    def benchmark(self, workload, baseline):
        report = self._scratch / f"{len(self.rows)}.json"
        contenders = [baseline, "lazy"] if baseline else ["lazy"]
        options = ["--host", "cuda", "--rounds", 5, "--json", report, "--workloads", workload]
        outcome = self.run(["-m", "benchmarks", *options, "--contenders", *contenders], END)
        details = outcome.last_line if outcome.status else ""
        if outcome.status == 0:
            ours = json.loads(report.read_text())[workload]["lazy"]
            details = f"{ours['step_ms']:.2f} ms a step, first in {ours['first_step_s']:.1f} s"
            details += f", {ours['speedup']:.2f} times {baseline}" if baseline else ", no baseline"
        self.add(f"Benchmark {workload}", outcome, details)


def summary(report, outcome):
    """The details of a run of pytest, and its result if it failed before its time was up."""
    if not report.exists():
        return outcome.last_line, None
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    failed = [c.get("name") for c in cases if any(part.tag in ("failure", "error") for part in c)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    details = f"{len(cases) - len(failed) - skipped} passed, {skipped} skipped"
    if not failed:
        return details, None
    return f"{details}, {len(failed)} failed: {', '.join(failed[:3])}", FAILED


def table(rows):
    lines = ["| Check | Result | Seconds | Details |", "|---|---|---|---|"]
    for check, result, seconds, details in rows:
        text = " ".join(details.replace("|", "\\|").split())[:300]
        lines.append(f"| {check} | {result} | {seconds:.0f} | {text} |")
    return "\n".join(lines)


def run_all(check):
    """Says whether all is well. A benchmark for which there was no time is no failure."""
    if not (machine := check.start()):
        return False
    check.demo()
    for name, files in TESTS.items():
        check.tests(name, files)
    have_passed = all(row.result == PASSED for row in check.rows)
    # Emulation has no speed to measure, so one workload shows that the measuring works.
    chosen = BENCHMARKS[:1] if machine["is_emulated"] else BENCHMARKS
    has_baseline = machine["has_baseline"] and not machine["is_emulated"]
    for pair in dict.fromkeys((name, base if has_baseline else None) for name, base in chosen):
        check.benchmark(*pair)
    return have_passed and all(row.result != FAILED for row in check.rows)


def main():
    folder = Path(os.environ.get("OUT") or ROOT / "build")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "gpu-check.log"
    with path.open("w") as log, tempfile.TemporaryDirectory() as scratch:
        check = Check(log, scratch)
        try:
            is_well = run_all(check)
        finally:
            print(f"\n{table(check.rows)}\n\nAll the output is in {path}.")
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
