"""Finds where activation checkpointing computes a part of the forward pass again.

XLA would merge that with the first time, and so keep the very activations that the user has paid to
drop. It is enough to hold back the first product, since all that follows depends on it.
"""

import re
from collections.abc import Sequence

from torch_xlaplugin._lowering.call import Call
from torch_xlaplugin._lowering.nodes import Node

# Below this a result is not worth a second product.
_MIN_ELEMENTS = 1 << 14


def barriers(nodes: Sequence[Node], products: re.Pattern[str]) -> dict[int, list[int]]:
    """By the number of a node, the values that pass a barrier together before it.

    Those are its operands that are no weights, and the latest new value, which it has to wait for.
    """
    first_equal: dict[int, int] = {}
    seen: dict[tuple[int, ...], int] = {}
    computed: set[int] = set()
    found: dict[int, list[int]] = {}
    last_backward = latest = -1
    for index, node in enumerate(nodes):
        call = node.call
        key = id(call), *(first_equal.get(value, value) for value in node.operands)
        twin = seen.setdefault(key, index)
        if isinstance(call, Call) or not computed.isdisjoint(node.operands):
            computed.update(node.results)
        is_again = twin < min(index, last_backward) and products.fullmatch(call.name)
        if is_again and node.operands and sum(x.size for x in call.results) >= _MIN_ELEMENTS:
            held = [value for value in node.operands if value in computed] or node.operands
            found[node.number] = [*dict.fromkeys(v for v in held if v != latest), latest]
        elif twin < index:
            first_equal |= zip(node.results, nodes[twin].results, strict=True)
        elif isinstance(call, Call) and node.results:
            latest = node.results[0]
            last_backward = index if "backward" in call.name else last_backward
    return found
