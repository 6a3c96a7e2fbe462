"""The same elementwise work on many tensors, such as an optimizer's on its parameters.

XLA:CPU makes a kernel for each result. Joined end to end, the small tensors share theirs, which
shortens the compile and shrinks the program. A GPU would need more kernels to part them again.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from torch_xlaplugin._lowering import native

Arrays = list[Array]


class Item(NamedTuple):
    tensors: Arrays  # Of one shape.
    numbers: Arrays  # Its own, 0-dim.


# It takes an item's tensors, its numbers, and the shared ones.
Function = Callable[[Arrays, Arrays, Arrays], Sequence[Array]]


def _together(function: Function, items: list[Item], shared: Arrays) -> list[Arrays]:
    operands, tree = jax.tree.flatten((items, shared))
    shapes = [item.tensors[0].shape for item in items]

    def apart(*operands: Array) -> Arrays:
        items, shared = jax.tree.unflatten(tree, operands)
        return [result for tensors, own in items for result in function(tensors, own, shared)]

    def joined(*operands: Array) -> Arrays:
        items, shared = jax.tree.unflatten(tree, operands)
        owners = np.arange(len(items), dtype=np.min_scalar_type(len(items)))
        owners = owners.repeat([item.tensors[0].size for item in items])
        tensors, numbers = (
            [native.join(column) for column in zip(*rows, strict=True)]
            for rows in zip(*items, strict=True)
        )
        results = function(tensors, [each[owners] for each in numbers], shared)
        parts = (native.split(result, shapes) for result in results)
        return list(itertools.chain(*zip(*parts, strict=True)))

    results = native.by_platform(operands, apart, cpu=joined)
    width = len(results) // len(items)
    return [results[first : first + width] for first in range(0, len(results), width)]


def each(function: Function, items: list[Item], shared: Callable[[Any], Arrays]) -> list[Arrays]:
    """The results of `function` for each item. `shared` gives the numbers for a dtype."""
    alike = collections.defaultdict(list)
    for index, (tensors, _) in enumerate(items):
        if native.are_fixed(*tensors) and native.is_small(tensors[0]):
            alike[tuple(x.dtype for x in tensors)].append(index)
    done: dict[int, Arrays] = {}
    for (dtype, *_), members in alike.items():
        if len(members) >= native.MIN_MEMBERS:
            results = _together(function, [items[index] for index in members], shared(dtype))
            done |= zip(members, results, strict=True)
    return [
        done.get(index) or list(function(*item, shared(item.tensors[0].dtype)))
        for index, item in enumerate(items)
    ]
