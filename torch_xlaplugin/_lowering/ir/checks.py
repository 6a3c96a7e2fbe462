"""Errors that depend on data. XLA cannot raise, so each check is a flag in the run's status.

The recorder leaves out those that `bounds.py` can decide at the call.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.ir import bounds


class _IndexError(IndexError, RuntimeError):
    pass


# For a bad index that eager, and so the interpreter, reports as a `RuntimeError`.
BAD_INDEX = _IndexError


class Check(NamedTuple):
    error: type[Exception]
    message: str  # Continues a sentence that starts with the operator's name.
    at_call: bool = False  # The call waits for the device, to raise where a `try` expects it.


_collected: ContextVar[list[tuple[Check, Array]]] = ContextVar("checks")


@contextmanager
def collecting() -> Iterator[list[tuple[Check, Array]]]:
    """Gathers each check of the block, with a flag that is true if it fails."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


def forward(check: Check, failed: Array) -> None:
    _collected.get().append((check, failed))


def forward_all(found: Iterable[Check], failures: Iterable[Array]) -> None:
    _collected.get().extend(zip(found, failures, strict=True))


def require(holds: Any, error: type[Exception], message: str, at_call: bool = False) -> None:
    """Fails the operator unless `holds` is true everywhere. Not for use inside `lax` loops."""
    if jnp.size(holds):
        forward(Check(error, message, at_call), ~jnp.all(holds))


def require_between(
    x: Array, least: int, greatest: int, error: type[Exception], message: str
) -> None:
    """Like `require`, for a range of integers. The recorder can decide this from their bounds."""
    if x.size and isinstance(greatest, int) and greatest < least:
        require(False, error, message)
    elif x.size:
        forward(Check(error, message), bounds.is_outside(x, least, greatest))


def checked_index(
    index: Array, size: int, *, wrap: bool = False, error: type[Exception] = IndexError
) -> Array:
    """`index`, checked and then made safe to use. With `wrap`, negatives count from the end."""
    low = -size if wrap else 0
    index = index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)
    require_between(index, low, size - 1, error, f"got an index outside [{low}, {size})")
    index = jnp.where(index < 0, index + size, index) if wrap else index
    is_small = isinstance(size, int) and size < 2**31
    return jnp.clip(index, 0, size and size - 1).astype(jnp.int32 if is_small else jnp.int64)
