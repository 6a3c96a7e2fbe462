"""Stands in for an executable where a dry run computes nothing."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_xlaplugin._executor.partitioning import Sharded, Target
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._runtime import placements

_MAX_STEERING_ELEMENTS = 1 << 20

is_in_use = False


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

    def __init__(self, outputs: Sequence[np.ndarray]) -> None:
        self._outputs = outputs

    def __call__(self, *arguments: Any) -> Sequence[np.ndarray]:
        return self._outputs

    def as_text(self) -> str:
        return ""

    def cost_analysis(self) -> None:
        return None

    def memory_analysis(self) -> None:
        return None


def zeros(spec: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def _spread(array: np.ndarray, on_gpus: Any) -> np.ndarray:
    spread = array.view(_Spread)
    spread.sharding = placements.sharding_of(placements.spec_of(on_gpus))
    return spread


def of_compiled(target: Target, compiled: Any) -> Executable:
    outputs = list(map(zeros, compiled.out_info))
    is_sharded = isinstance(target, Sharded)
    return Executable(
        list(map(_spread, outputs, compiled.output_shardings)) if is_sharded else outputs
    )


def of_graph(graph: Graph) -> Executable:
    """For a rank of a job, whose programs have no bundle."""
    status = np.zeros(max(len(graph.checks), 1), bool)
    return Executable([*(zeros(graph.values[value]) for value in graph.outputs), status])
