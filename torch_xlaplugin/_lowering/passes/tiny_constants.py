"""XLA flushes denormals as it folds constants, so a tiny constant is hidden from it."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_xlaplugin._lowering.ir.graph import Graph
from torch_xlaplugin._lowering.numerics import opaque

_LEAST_WITH_A_NORMAL_SQUARE = 2.0**-63


def hide_tiny_constants(graph: Graph) -> Graph:
    def hidden(number: Any) -> Any:
        is_tiny = isinstance(number, np.floating) and 0 < abs(number) < _LEAST_WITH_A_NORMAL_SQUARE
        return opaque(jnp.asarray(number)) if is_tiny else number

    return graph._replace(scalars=list(map(hidden, graph.scalars)))
