"""`python -m torch_xlaplugin explain SCRIPT` and `python -m torch_xlaplugin info`."""

import argparse
import sys
from collections.abc import Sequence

from torch_xlaplugin import __version__
from torch_xlaplugin._base import scripts as _scripts
from torch_xlaplugin._debug import environment
from torch_xlaplugin._debug.explanation import explain


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_xlaplugin")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, platform and devices, and name mismatches")
    run = commands.add_parser("explain", help="run a script and report why its steps are slow")
    run.add_argument("--json", metavar="FILE", help="write the report to this file too")
    run.add_argument(
        "--peak-flops", type=float, metavar="N", help="the device's peak FLOP/s, such as 989e12"
    )
    _scripts.add_argument(run)
    return parser


def _info() -> int:
    facts, problems = environment.describe(__version__)
    print(*facts, "", sep="\n")
    print("\n".join(f"Mismatch in {problem}" for problem in problems) or "No mismatch found.")
    return int(bool(problems))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "info":
        return _info()
    script = _scripts.find(parser, options.script[0])
    try:
        explanation = explain(json=options.json, peak_flops=options.peak_flops)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return _scripts.run(script, options.script[1:], explanation)


if __name__ == "__main__":
    sys.exit(main())
