"""Views that take a vector apart, such as those of an optimizer's step counts.

On the CPU each offset would make a kernel of its own to compile. One `packing.split` serves all.
"""

import collections
from collections.abc import Iterable

import numpy as np

from torch_xlaplugin._lowering.call import Scalars
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.storage import Access


def reads(nodes: Iterable[Node], scalars: Scalars) -> dict[int, int]:
    """By a node's number, the element that it reads of a vector of which most are read."""
    by_vector: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    for node in nodes:
        if isinstance(node.call, Access) and node.call.reads_an_element:
            (offset,) = scalars[node.scalars]
            if isinstance(offset, np.generic):
                by_vector[node.operands[0], node.call.base.shape[0]][node.number] = int(offset)
    return {
        number: offset
        for (_, size), offsets in by_vector.items()
        if 2 * len(set(offsets.values())) > size
        for number, offset in offsets.items()
    }
