"""Loops that count or test on the device."""

from torch import while_loop

from torch_xlaplugin._compat.loops import fori_loop

__all__ = ["fori_loop", "while_loop"]
