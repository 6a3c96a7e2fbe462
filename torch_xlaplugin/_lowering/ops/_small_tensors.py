"""The same elementwise work on many tensors, such as an optimizer's on its parameters."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from torch_xlaplugin._lowering import packing
from torch_xlaplugin._lowering.selection import are_fixed, replaceable

Arrays = list[Array]


class Item(NamedTuple):
    tensors: Arrays  # Of one shape.
    numbers: Arrays  # Its own, 0-dim.


# It takes an item's tensors, its numbers, and the shared ones.
Function = Callable[[Arrays, Arrays, Arrays], Sequence[Array]]


@replaceable
def on_each(*operands: Array, function: Function, tree: Any) -> Arrays:
    """`tree` makes the items and the shared numbers of the operands."""
    items, shared = jax.tree.unflatten(tree, operands)
    return [result for tensors, own in items for result in function(tensors, own, shared)]


def _together(function: Function, items: list[Item], shared: Arrays) -> list[Arrays]:
    operands, tree = jax.tree.flatten((items, shared))
    results = on_each(*operands, function=function, tree=tree)
    width = len(results) // len(items)
    return [results[first : first + width] for first in range(0, len(results), width)]


def each(function: Function, items: list[Item], shared: Callable[[Any], Arrays]) -> list[Arrays]:
    """The results of `function` for each item. `shared` gives the numbers for a dtype."""
    alike = collections.defaultdict(list)
    for index, (tensors, _) in enumerate(items):
        if are_fixed(*tensors) and packing.is_small(tensors[0]):
            alike[tuple(x.dtype for x in tensors)].append(index)
    done: dict[int, Arrays] = {}
    for (dtype, *_), members in alike.items():
        if len(members) >= packing.MIN_MEMBERS:
            results = _together(function, [items[index] for index in members], shared(dtype))
            done |= zip(members, results, strict=True)
    return [
        done.get(index) or list(function(*item, shared(item.tensors[0].dtype)))
        for index, item in enumerate(items)
    ]
