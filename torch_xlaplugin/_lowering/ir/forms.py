"""Parts a call into its sizes and its *form*: all that remains when the sizes are left out.

Calls of one form can share a program with dynamic sizes. Sizes 0 and 1 belong to the form, since
torch and the lowerings treat them apart.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch_xlaplugin._lowering.ir.sizes import Size
from torch_xlaplugin._lowering.ir.specs import Layout, Operand


class FixedError(Exception):
    """This call cannot be traced again with other sizes."""


class Resizer(Protocol):
    """Visits the sizes of a call in a fixed order, and gives what takes the place of each."""

    def number(self, value: int) -> Any:
        """For an integer that any value may replace."""

    def call(self, call: Any) -> Any:
        """For a `Call` or an `Access` inside a traced function."""


def _is_size(item: Any) -> bool:
    return (type(item) is int and item > 1) or isinstance(item, Size)


def resized_ints(resizer: Resizer, values: Iterable[int]) -> tuple[Any, ...]:
    return tuple([resizer.number(value) if _is_size(value) else value for value in values])


def resized(resizer: Resizer, item: Any, has_sizes: bool = False) -> Any:
    """Replaces the sizes of the layouts in `item`, and with `has_sizes` its plain integers too."""
    if isinstance(item, Layout):
        shape, strides = resized_ints(resizer, item.shape), resized_ints(resizer, item.strides)
        if isinstance(item, Operand):
            return Operand(shape, strides, item.dtype, item.index)
        return Layout(shape, strides, item.dtype)
    if type(item) in (list, tuple):
        return [resized(resizer, each, has_sizes) for each in item]
    return resizer.number(item) if has_sizes and _is_size(item) else item


class Form(NamedTuple):
    name: int  # A hash of the form, which fits an int64.
    sizes: list[int]


class Collector:
    """The `Resizer` that finds a form."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def number(self, value: int) -> Any:
        self.sizes.append(value)
        return ...

    def call(self, call: Any) -> int:
        self.sizes += call.form.sizes
        return call.form.name

    def form(self, *remains: object) -> Form:
        return Form(name_of(remains), self.sizes)


def name_of(remains: object) -> int:
    digest = hashlib.blake2b(repr(remains).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
