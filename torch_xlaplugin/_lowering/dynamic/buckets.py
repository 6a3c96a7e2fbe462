"""How far a bucket pads each size.

Any choice is safe, since a run may use a bucket only if each size fits its extent. A good choice
gives related sizes related extents, so that they outgrow the bucket together and need no copies.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_xlaplugin._lowering.ir.forms import FixedError
from torch_xlaplugin._lowering.ir.sizes import Size, settled, varies

# The length of the vector in which a program gets the true sizes.
MAX_SIZES = 512

# A size this far below another, such as a cache's length before a token joins it, has its extent.
_MAX_GAP = 8
_MAX_FACTORS = 16  # Only the smallest sizes are tried as the factors of others.

Values = tuple[int, ...]  # A size's value in each sample.


class Factor(NamedTuple):
    size: Any
    extent: int


# An axis that a reshape has merged keeps the padding of each part, outermost first. Closing those
# gaps would copy the activations around every linear layer. An axis of one factor is *compact*.
Axis = tuple[Factor, ...]


def size_of(axis: Axis) -> Any:
    return math.prod(factor.size for factor in axis)


def extent_of(axis: Axis) -> int:
    return math.prod(factor.extent for factor in axis)


def rounded_up(size: int, is_coarse: bool = False) -> int:
    """The next of 2, 3, 4, 6, 8, 12, 16 and so on, which pads a sixth on average.

    The coarse series has only the powers of two.
    """
    power = 1 << max(size - 1, 1).bit_length()
    return power if is_coarse or size > power // 4 * 3 else power // 4 * 3


def _multiple(values: Values, unit: Values) -> int:
    """The constant by which `values` is a multiple of `unit`, or 0."""
    ratio = values[0] // unit[0]
    return ratio if all(v == ratio * u for v, u in zip(values, unit, strict=True)) else 0


def _gap(values: Values, top: Values) -> int | None:
    gaps = set(map(operator.sub, top, values))
    return gaps.pop() if len(gaps) == 1 else None


class Relations:
    """Which dimensions of a graph's tensors follow from others. The rest are its *roots*."""

    def __init__(self, dimensions: Iterable[Values]) -> None:
        self.roots: list[Values] = []
        self._products: dict[Values, tuple[int, tuple[Values, ...]]] = {}
        self._below: dict[Values, tuple[Values, int]] = {}
        free: list[Values] = []
        for values in sorted(set(dimensions), key=lambda each: each[::-1]):
            factors = free[:_MAX_FACTORS]
            groups = (itertools.combinations_with_replacement(factors, n) for n in (1, 2, 3))
            for group in itertools.chain(*groups):
                if ratio := _multiple(values, tuple(map(math.prod, zip(*group, strict=True)))):
                    self._products[values] = ratio, group
                    break
            else:
                free.append(values)
        for values in free[::-1]:
            gaps = ((root, _gap(values, root)) for root in self.roots)
            if near := next(((root, gap) for root, gap in gaps if gap is not None), None):
                self._below[values] = near
            else:
                self.roots.append(values)

    def extents(self, floor: int, is_coarse: bool = False) -> dict[Values, int]:
        """For the bucket of the last sample, with no root's extent below `floor`."""
        found = {root: rounded_up(max(root[-1], floor), is_coarse) for root in self.roots}
        for values, (root, gap) in self._below.items():
            found[values] = found[root] - (gap if gap > _MAX_GAP else 0)
        for values, (ratio, group) in self._products.items():
            found[values] = ratio * math.prod(found[each] for each in group)
        return found


class Bucket:
    def __init__(self, extents: Mapping[Values, int]) -> None:
        self._extents = dict(extents)
        self._layouts: dict[Size, Axis] = {}
        self.limits: dict[int, int] = {}  # The greatest value that each register may have.
        self.slots: dict[int, int] = {}  # Where the program finds each register that it needs.

    def _extent(self, size: Any) -> int:
        if not varies(size):
            return getattr(size, "value", size)
        if size.values in self._extents:
            return self._extents[size.values]
        # Nothing is known of a variable or of a remainder, so each is rounded up by itself.
        operation, a, b = size.source or (operator.mod, 0, 0)
        grows = operation in (operator.add, operator.mul, max, min)
        if grows or (operation in (operator.sub, operator.floordiv) and not varies(b)):
            extent = operation(self._extent(a), self._extent(b))
        elif operation is operator.sub:
            extent = self._extent(a)
        else:
            extent = rounded_up(size.value)
        return self._extents.setdefault(size.values, max(extent, size.value))

    def compact(self, size: Any) -> Axis:
        if not varies(size := settled(size)):
            return (Factor(size, size),)
        extent = self.limits[size.register] = max(self._extent(size), 1)
        if extent >= 2**31:
            raise FixedError("A dynamic axis is indexed with 32 bits.")
        return (Factor(size, extent),)

    def note(self, axes: Sequence[Axis]) -> None:
        for axis in axes:
            if len(axis) > 1:
                self._layouts.setdefault(size_of(axis), axis)

    def usual(self, size: Any) -> Axis:
        """The layout for a new axis: that which other arrays have for this size."""
        return self._layouts.get(size) or self.compact(size)

    def slot(self, size: Size) -> int:
        if (slot := self.slots.setdefault(size.register, len(self.slots))) >= MAX_SIZES:
            raise FixedError(f"A program takes at most {MAX_SIZES} sizes.")
        return slot

    def holds(self, registers: Sequence[int]) -> bool:
        return all(0 <= registers[register] <= most for register, most in self.limits.items())
