"""Checks the device against the CPU on PyTorch's operator database.

python tests/conformance/run.py 'linalg.*' sort -m float32 gradient
python tests/conformance/run.py --write docs/reference/operators.md
"""

import argparse
import collections
import fnmatch
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import report

# Processor seconds, so that a busy machine changes no verdict.
_MAX_SECONDS = 120

_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


def read(log):
    """The last record of each case."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {(record["operator"], record["mode"]): record for record in map(json.loads, lines)}


def append(log, record):
    with log.open("a") as file:
        print(json.dumps(record), file=file)
    return record


def describe(record):
    line = f"{record['operator']} [{record['mode']}] {record['status']} {record['detail']}"
    if record["fallbacks"]:
        line += f" FALLBACK {' '.join(record['fallbacks'])} ({record['why']})"
    return line


def work(options):
    # The supervisor has no use for the device or the database, which take seconds to load.
    sys.path.append(str(Path(__file__).parents[1]))
    import harness
    import samples

    from torch_xlaplugin._executor.executor import executor

    # Thousands of programs that run once have no place in the user's cache.
    executor.compiler.disk_cache.configure(options.log.parent, readonly=True)
    if unknown := set(options.modes or ()) - harness.MODES.keys():
        sys.exit(f"No such mode: {', '.join(unknown)}. There are: {', '.join(harness.MODES)}.")
    names = [
        name
        for name in samples.OPERATORS
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.operators)
    ]
    if not names:
        sys.exit(f"No operator of op_db matches {' '.join(options.operators)}.")
    done = {case for case, record in read(options.log).items() if record["status"] != "begun"}
    harness.sharding_seed, harness.execution = options.sharded, options.execution
    gc.freeze()  # Or each collection walks the whole database.

    def note(name, mode, verdict):
        return append(options.log, {"operator": name, "mode": mode, **verdict._asdict()})

    for mode in options.modes or harness.MODES:
        for name in names:
            if (name, mode) in done or not harness.applies(samples.OPERATORS[name], mode):
                continue
            note(name, mode, harness.Verdict("begun"))
            signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
            record = note(name, mode, harness.check(samples.OPERATORS[name], mode, options.samples))
            signal.setitimer(signal.ITIMER_PROF, 0)
            if report.is_failure(record) or record["fallbacks"]:
                print(describe(record), flush=True)


def supervise(options):
    """Restarts the worker after each crash. It goes on from the log."""
    environment = dict(os.environ)
    if options.quick:
        environment["XLA_FLAGS"] = f"{environment.get('XLA_FLAGS', '')} {_QUICK}"
    if options.sharded is not None:
        environment |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4", "XLA_USE_SPMD": "1"}
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", "--log", options.log]
    while True:
        if not (code := subprocess.run(command, env=environment).returncode):
            return
        begun = [record for record in read(options.log).values() if record["status"] == "begun"]
        if code > 0 or not begun:
            sys.exit(code)
        crash = begun[-1] | {"status": "crash", "detail": signal.Signals(-code).name}
        print(describe(append(options.log, crash)), flush=True)


def summarise(options):
    records = read(options.log)
    for mode in dict.fromkeys(mode for _, mode in records):
        own = [record for record in records.values() if record["mode"] == mode]
        counts = collections.Counter(record["status"] for record in own)
        counts["with a fallback"] = sum(bool(record["fallbacks"]) for record in own)
        print(f"{mode}: " + ", ".join(f"{count} {what}" for what, count in counts.items()))
    return records


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("operators", nargs="*", default=["*"], help="shell patterns of names")
    parser.add_argument("-m", "--modes", nargs="+", help="float32, strided, gradient, ...")
    parser.add_argument("-n", "--samples", type=int, default=3, help="for each operator and mode")
    parser.add_argument("--quick", action="store_true", help="compile without LLVM's optimiser")
    parser.add_argument("--sharded", type=int, metavar="SEED", help="split operands over 4 devices")
    parser.add_argument(
        "--execution", default="compile", help="interpret, recorded, ...: see harness.py"
    )
    parser.add_argument("--log", type=Path, help="keep the verdicts here, and skip those it has")
    parser.add_argument("--write", type=Path, help="write the report to this Markdown file")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    with tempfile.TemporaryDirectory() as folder:
        options.log = options.log or Path(folder, "verdicts.jsonl")
        supervise(options)
        records = summarise(options)
    if options.write:
        options.write.write_text(report.page(records, options.samples, options.quick))
    surprises = [record for record in records.values() if report.surprise(record)]
    for record in surprises:
        print(f"{record['operator']} [{record['mode']}] {report.surprise(record)}")
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main()
