"""Stands in for an executable where a dry run computes nothing."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_xlaplugin._executor.partitioning import Sharded, Target
from torch_xlaplugin._runtime import placements

_MAX_STEERING_ELEMENTS = 1 << 20


class _Spread(np.ndarray):
    """Remembers how the GPUs would hold it, on which the next program depends."""

    sharding: Any


def steers(target: Target) -> bool:
    """Small work on integers alone, such as DDP's handshake, decides what a script does next."""
    graph = target.graph
    specs = [*graph.inputs, *graph.values]
    return all(
        not jnp.issubdtype(spec.dtype, jnp.inexact) and spec.size <= _MAX_STEERING_ELEMENTS
        for spec in specs
    )


class Executable:
    """Gives zeros that take no memory. No check fails."""

    def __init__(self, target: Target, compiled: Any) -> None:
        self._outputs = [
            np.broadcast_to(np.zeros((), spec.dtype), spec.shape) for spec in compiled.out_info
        ]
        if isinstance(target, Sharded):
            self._outputs = list(map(self._spread, self._outputs, compiled.output_shardings))

    @staticmethod
    def _spread(zeros: np.ndarray, on_gpus: Any) -> np.ndarray:
        spread = zeros.view(_Spread)
        spread.sharding = placements.sharding_of(placements.spec_of(on_gpus))
        return spread

    def __call__(self, *arguments: Any) -> Sequence[np.ndarray]:
        return self._outputs

    def as_text(self) -> str:
        return ""

    def cost_analysis(self) -> None:
        return None

    def memory_analysis(self) -> None:
        return None
