"""The same elementwise function on many tensors, such as an optimizer's on its parameters."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from torch_xlaplugin._lowering import packing
from torch_xlaplugin._lowering.selection import are_fixed, replaceable

Arrays = Sequence[Array]
Item = tuple[Arrays, Arrays]  # Tensors of one shape, and the 0-dim numbers that go with them.
# It takes an item's tensors, the item's numbers, and the numbers that all items share.
Function = Callable[[Arrays, Arrays, Arrays], Arrays]


@replaceable
def on_each(*operands: Array, function: Function, tree: Any) -> Arrays:
    """`tree` turns the operands into the items and the shared numbers."""
    items, shared = jax.tree.unflatten(tree, operands)
    return [result for tensors, own in items for result in function(tensors, own, shared)]


def each(function: Function, items: list[Item], shared: Callable[[Any], Arrays]) -> list[Arrays]:
    """The results of `function` for each item. `shared` gives the shared numbers in a dtype."""
    alike = collections.defaultdict(list)
    for index, (tensors, _) in enumerate(items):
        if are_fixed(*tensors) and packing.is_small(tensors[0]):
            alike[tuple(x.dtype for x in tensors)].append(index)
    done: dict[int, Arrays] = {}
    for (dtype, *_), members in alike.items():
        if len(members) >= packing.MIN_MEMBERS:
            operands, tree = jax.tree.flatten(([items[i] for i in members], shared(dtype)))
            results = on_each(*operands, function=function, tree=tree)
            width = len(results) // len(members)
            done |= {i: results[n * width : (n + 1) * width] for n, i in enumerate(members)}
    return [
        done.get(index) or function(tensors, numbers, shared(tensors[0].dtype))
        for index, (tensors, numbers) in enumerate(items)
    ]
