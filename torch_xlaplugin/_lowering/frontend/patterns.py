"""Remembers Meta's answers for calls whose results follow from which sizes are equal.

Meta's kernels are mostly Python, and would take most of the time of recording a new size.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_xlaplugin._lowering.ir.specs import Arguments, Layout, Number, Operand, leaves


def _ranks(values: Sequence[int]) -> dict[int, int]:
    """Keeps 0 and 1, and the order of the others."""
    return {value: rank for rank, value in enumerate(sorted({0, 1, *values}))}


def _inner_dims(layout: Layout) -> list[list[int]]:
    """For each dimension, those whose sizes multiply to its stride if there are no gaps."""
    moving = [dim for dim, size in enumerate(layout.shape) if size > 1]
    return [[d for d in moving if 0 < layout.strides[d] < stride] for stride in layout.strides]


def _strides(shape: Sequence[int], inner: list[list[int]]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim] for dim in dims) for dims in inner)


class Result(NamedTuple):
    """A result's layout, in terms of a pattern."""

    ranks: list[int]
    inner: list[list[int]]
    dtype: torch.dtype


class Pattern:
    """A call's arguments, with only the order of its sizes and of each operand's strides."""

    def __init__(self, op: Any, arguments: Arguments) -> None:
        flat = list(leaves(arguments))
        self._ranks = _ranks([n for item in flat if isinstance(item, Operand) for n in item.shape])
        lengths = tuple(len(item) for item in arguments if isinstance(item, list))
        self.key = op, torch.get_default_dtype(), lengths, tuple(map(self._part, flat))

    def _part(self, item: Any) -> Hashable:
        if not isinstance(item, Operand):
            return repr((item.value, item.dtype) if isinstance(item, Number) else item)
        order, dense = _ranks(item.strides), _strides(item.shape, _inner_dims(item))
        dims = zip(item.shape, item.strides, dense, strict=True)
        return item.dtype, *((self._ranks[n], order[s], s == d) for n, s, d in dims)

    def described(self, layout: Any) -> Result | None:
        """None for a result that does not follow from the pattern."""
        if not isinstance(layout, Layout) or not self._ranks.keys() >= set(layout.shape):
            return None
        result = Result([self._ranks[n] for n in layout.shape], _inner_dims(layout), layout.dtype)
        return result if self.layout(result) == layout else None

    def layout(self, result: Result) -> Layout:
        sizes = list(self._ranks)
        shape = tuple(sizes[rank] for rank in result.ranks)
        return Layout(shape, _strides(shape, result.inner), result.dtype)
