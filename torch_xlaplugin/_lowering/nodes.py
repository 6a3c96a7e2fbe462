"""One recorded call, with its place in a graph."""

from typing import NamedTuple

from torch_xlaplugin._lowering.call import Call
from torch_xlaplugin._lowering.storage import Access


class Node(NamedTuple):
    number: int  # Its index in the graph.
    call: Call | Access
    operands: list[int]  # Values count up from 0 in node order. Input i is ~i.
    results: range
    scalars: slice
