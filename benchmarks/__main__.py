"""Times contenders side by side: each in its own process, in turns, with their values checked."""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.workloads import CUDA_ONLY, EVERYWHERE, STOCK, WORKLOADS


class Contender(NamedTuple):
    target: str | None  # A package that provides the xla device, or None for the host.
    compiler: str = ""
    execution: str = ""


CONTENDERS = {
    "eager": Contender(None),
    "inductor": Contender(None, "inductor"),
    "inductor-tuned": Contender(None, "inductor-tuned"),
    "lazy": Contender("torch_xlaplugin"),
    "compiled": Contender("torch_xlaplugin", "openxla"),
    "captured": Contender("torch_xlaplugin", "capture"),
    "always-compile": Contender("torch_xlaplugin", execution="compile"),
    "torch_xla": Contender("torch_xla"),
}


class Worker:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def answer(self) -> dict[str, float]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args!r} ended early; its error is above.")
        return json.loads(line)

    def time(self, steps: int) -> dict[str, float]:
        time.sleep(0.03)  # The last contender's threads spin for a moment after their work.
        print(steps, file=self._process.stdin, flush=True)
        return self.answer()


@contextlib.contextmanager
def started(workload: str, name: str, options: argparse.Namespace) -> Iterator[Worker]:
    target, compiler, execution = CONTENDERS[name]
    python = options.torch_xla_python if name == "torch_xla" else sys.executable
    command = [python, "-m", "benchmarks.worker", workload, target or options.host, compiler]
    with tempfile.TemporaryDirectory() as cold:
        environment = os.environ | {
            "PJRT_DEVICE": options.host.upper(),
            "XLA_EXECUTION": execution,
            "XLA_PERSISTENT_CACHE_PATH": cold,
            "TORCHINDUCTOR_CACHE_DIR": str(options.inductor_cache or cold),
        }
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        root = Path(__file__).parent.parent
        with subprocess.Popen(command, env=environment, cwd=root, **pipes) as process:
            yield Worker(process)


def measure(workload: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        workers, results, steps = {}, {}, {}
        for name in options.contenders:
            workers[name] = stack.enter_context(started(workload, name, options))
            results[name] = workers[name].answer()
            steps[name] = max(2, round(1e3 * options.seconds / workers[name].time(2)["step"]))
        rounds = [{n: w.time(steps[n]) for n, w in workers.items()} for _ in range(options.rounds)]

    reference = options.contenders[0]
    tolerance = 2e-2 if workload.endswith("_amp") else 2e-3
    summary: dict[str, dict[str, Any]] = {}
    for name, result in results.items():
        own = [turn[name] for turn in rounds]
        low, _, high = statistics.quantiles((turn["step"] for turn in own), method="inclusive")
        summary[name] = result | {
            **{f"{k}_ms": statistics.median(t[k] for t in own) for k in own[0] if k != "peak_mb"},
            "step_quartiles_ms": [low, high],
            "speedup": statistics.median(t[reference]["step"] / t[name]["step"] for t in rounds),
            "peak_mb": own[-1]["peak_mb"],
            "agrees": math.isclose(result["check"], results[reference]["check"], rel_tol=tolerance),
        }
    return summary


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME")
    which.add_argument(
        "--stock",
        action="store_const",
        const=list(STOCK),
        dest="workloads",
        help="twelve architectures from transformers, each at two sizes",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=["eager", "inductor-tuned", "lazy", "captured"],
        help="the first is the reference for values and speed",
    )
    parser.add_argument("--host", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--torch-xla-python", help="an interpreter that has the original torch_xla")
    parser.add_argument(
        "--inductor-cache",
        type=lambda text: Path(text).absolute(),
        help="a folder that keeps Inductor's code between runs, whose starts are then not cold",
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each turn")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--chart", type=Path, help="where to draw the speedups")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a spread needs --rounds of 2 or more")
    if "torch_xla" in options.contenders and not options.torch_xla_python:
        parser.error("the contender torch_xla needs --torch-xla-python")
    if options.torch_xla_python and "torch_xla" not in options.contenders:
        options.contenders.append("torch_xla")
    options.workloads = options.workloads or list(
        EVERYWHERE if options.host == "cpu" else EVERYWHERE | CUDA_ONLY
    )
    return options


def main() -> None:
    options = parse_options()
    results: report.Results = {}
    print(report.HEADER)
    for workload in options.workloads:
        results[workload] = measure(workload, options)
        print(report.rows(workload, results[workload]), flush=True)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.conclusion(results))
    if options.chart:
        report.draw(results, options.chart)
    if not all(figures["agrees"] for row in results.values() for figures in row.values()):
        sys.exit("Some contenders disagree on the loss, so their times do not count.")


if __name__ == "__main__":
    main()
