"""Runs a user's script inside one of our commands, as `python script.py` would."""

import argparse
import contextlib
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, then its own arguments")


def find(parser: argparse.ArgumentParser, name: str) -> Path:
    script = Path(name).expanduser()
    if not script.is_file():
        parser.error(f"there is no script at {script}")
    return script


def run(
    script: Path, arguments: Sequence[str], around: contextlib.AbstractContextManager[Any]
) -> int:
    """Returns the exit status. The context `around` exits before any traceback is printed."""
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    path = str(script.absolute())
    # A scheduler ends a job with this signal, and the report is wanted then too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with around:
            runpy.run_path(path, run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
