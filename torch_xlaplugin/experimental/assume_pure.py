"""A function that is recorded once."""

from torch_xlaplugin._compat.loops import assume_pure

__all__ = ["assume_pure"]
