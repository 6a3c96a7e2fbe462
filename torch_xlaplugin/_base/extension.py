"""Loads the C++ extension as `torch_xlaplugin._C`; `_C.pyi` describes it."""

import sys
from typing import TYPE_CHECKING

from torch_xlaplugin._base import versions

versions.check()

if TYPE_CHECKING:
    from torch_xlaplugin import _C
else:
    from torch_xlaplugin._base import build

    _C = sys.modules["torch_xlaplugin._C"] = build.load()

__all__ = ["_C"]
