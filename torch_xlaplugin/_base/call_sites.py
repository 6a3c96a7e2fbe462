"""Lines and scopes of the user's script, numbered so that every node can carry them cheaply.

csrc/aten/observation.h packs a line's number and a scope's number into one integer, a site.
"""

import enum
import functools
import sys
import sysconfig
import threading
import traceback
from collections import OrderedDict
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from torch_xlaplugin._base.extension import _C

PACKAGE = f"{Path(__file__).parents[1]}/"
TORCH = f"{Path(torch.__file__).parent}/"
_STANDARD = f"{sysconfig.get_path('stdlib')}/"
_GENERATED = ("<frozen ", "<eval_with_key>")


class Owner(enum.IntEnum):
    USER = 0
    LIBRARY = 1
    ENGINE = 2  # Where Python hands over to the backward pass.


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


Stack = tuple[Line, ...]  # Innermost first.


class Site(NamedTuple):
    line: Line
    scopes: tuple[str, ...]  # Outermost first.
    backward: bool


UNKNOWN = Line("<unknown>", 0, "")

_lock = threading.RLock()
_lines = [UNKNOWN]
_line_numbers = {UNKNOWN: 0}
_scopes: list[tuple[str, ...]] = [()]
_scope_numbers: OrderedDict[tuple[str, ...], int] = OrderedDict()


@functools.cache
def is_users(file: str) -> bool:
    """Whether `file` is user code. Third-party libraries count, since models often live in them."""
    is_standard = file.startswith(_STANDARD) and "-packages/" not in file
    return not (is_standard or file.startswith((PACKAGE, TORCH, *_GENERATED)))


def owner_of(code: CodeType) -> Owner:
    if is_users(code.co_filename):
        return Owner.USER
    return Owner.ENGINE if code.co_name == "_engine_run_backward" else Owner.LIBRARY


def line_at(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def line_of(frame: FrameType) -> int:
    line = line_at(frame)
    with _lock:
        if line not in _line_numbers and len(_lines) < 1 << _C.LINE_BITS:
            _lines.append(line)
            _line_numbers[line] = len(_lines) - 1
        return _line_numbers.get(line, 0)


def scope_number(scopes: tuple[str, ...]) -> int:
    """Names may include a step number and fill the table, so the least recent entry is reused."""
    if not scopes:
        return 0
    with _lock:
        if scopes in _scope_numbers:
            _scope_numbers.move_to_end(scopes)
        elif len(_scopes) < 1 << _C.SCOPE_BITS:
            _scope_numbers[scopes] = len(_scopes)
            _scopes.append(scopes)
        else:
            _scope_numbers[scopes] = number = _scope_numbers.popitem(last=False)[1]
            _scopes[number] = scopes
        return _scope_numbers[scopes]


def decode(site: int) -> Site:
    line, scope = site % (1 << _C.LINE_BITS), (site >> _C.LINE_BITS) % (1 << _C.SCOPE_BITS)
    return Site(_lines[line], _scopes[scope], site < 0)


def stack() -> Stack:
    """The user's lines that led to the caller."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return tuple(line_at(frame) for frame in frames if is_users(frame.f_code.co_filename))
