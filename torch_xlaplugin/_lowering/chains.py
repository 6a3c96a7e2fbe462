"""Keeps XLA:CPU from computing a long elementwise chain anew for each of its readers.

It copies cheap operations into every kernel that needs them, however many come before. The state of
a recurrent cell, or a residual stream, then costs the square of its length, to compile and to run.
Barriers are gone by that time, but a division is never copied, and one by 1 changes nothing.
"""

import re
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.selection import replaceable

_MAX_LENGTH = 4

# What such chains are made of. An operator that only moves numbers has to keep subnormal ones.
_LINKS = re.compile(r"aten::((add|sub|mul|addcmul|lerp)_?|_thnn_fused_.*)")


@replaceable
def stored(x: Array) -> Array:
    """`x`, computed once."""
    return x


def ends(nodes: Sequence[Node], starts: re.Pattern[str]) -> set[int]:
    """The values to store. The operators that `starts` matches store their results anyway."""
    lengths: dict[int, int] = {}
    found: set[int] = set()
    for node in nodes:
        if starts.fullmatch(node.call.name):
            continue
        is_link = bool(_LINKS.fullmatch(node.call.name))
        length = is_link + max((lengths.get(value, 0) for value in node.operands), default=0)
        if is_link and length >= _MAX_LENGTH:
            pairs = zip(node.results, node.call.results, strict=True)
            found |= {value for value, spec in pairs if jnp.issubdtype(spec.dtype, jnp.floating)}
        else:
            lengths |= dict.fromkeys(node.results, length)
    return found
