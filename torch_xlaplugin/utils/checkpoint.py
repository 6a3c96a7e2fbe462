"""Activation checkpointing with an optimization barrier."""

from torch_xlaplugin._compat.checkpointing import checkpoint

__all__ = ["checkpoint"]
