"""Small values that a step overwrites, such as biases and their moments, travel in one buffer.

jaxlib spends about 4 us on each buffer that a run takes or gives. While one program follows itself,
this packed buffer goes from run to run. Any other use of a member splits the buffer. The gradients
of those values, which are seldom read after the step, are returned in a second packed buffer.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torch_xlaplugin._lowering import packing
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph

Shapes = tuple[tuple[int, ...], ...]
# Takes the graph's inputs and then the packs of scalars. Gives the outputs and the status.
Step = Callable[..., Sequence[jax.Array]]

_split = jax.jit(packing.split, static_argnames="shapes")
_join = jax.jit(packing.join)


class PackedBuffer:
    """csrc/python/launch.cpp keeps it in the place of each member's buffer."""

    def __init__(self, array: jax.Array, shapes: Shapes) -> None:
        self.array, self._shapes = array, shapes

    def __len__(self) -> int:
        return len(self._shapes)

    @functools.cached_property
    @torch.compiler.disable
    def members(self) -> Sequence[jax.Array]:
        if isinstance(self.array, jax.Array) and self.array.is_deleted():
            return [self.array] * len(self)  # A run has taken it, and failed.
        with jax.enable_x64(True):
            return _split(self.array, shapes=self._shapes)


class Packing:
    """Which values of a graph are packed. Their buffer is the program's first input and output."""

    def __init__(self, graph: RecordedGraph, outputs: list[int]) -> None:
        self.outputs = outputs
        self.inputs = [graph.donated[output] for output in outputs]
        self.shapes = tuple(graph.inputs[index].shape for index in self.inputs)
        size, dtype = sum(map(math.prod, self.shapes)), graph.inputs[self.inputs[0]].dtype
        self.specs = [jax.ShapeDtypeStruct([size], dtype), *_without(graph.inputs, self.inputs)]
        places = _without(range(len(graph.inputs)), self.inputs)
        donated = set(graph.donated)
        self.donated = [0, *(1 + place for place, i in enumerate(places) if i in donated)]
        # A gradient is recognized by its size alone. A loss may well be read, so it is not packed.
        sizes = set(map(math.prod, self.shapes)) - {1}
        results = [graph.values[value] for value in graph.outputs]
        alike = [
            output
            for output in range(len(graph.donated), len(results))
            if results[output].dtype == dtype and results[output].size in sizes
        ]
        self._gradients = alike if len(alike) >= packing.MIN_MEMBERS else []
        self._gradient_shapes = tuple(results[output].shape for output in self._gradients)

    def wrap(self, step: Step) -> Step:
        @functools.wraps(step)
        def packed_step(buffer: jax.Array, *others: jax.Array) -> Sequence[jax.Array]:
            outputs = step(*_with(others, self.inputs, packing.split(buffer, shapes=self.shapes)))
            state, *gradients = (
                packing.join(*(outputs[index] for index in members))
                for members in (self.outputs, self._gradients)
                if members
            )
            *alone, status = _without(outputs, self.outputs + self._gradients)
            return state, *alone, *gradients, status

        return packed_step

    def arguments(self, inputs: list[Any], device: Any) -> list[Any]:
        with jax.default_device(device):
            return [_join(*(inputs[i] for i in self.inputs)), *_without(inputs, self.inputs)]

    def buffers(self, results: Sequence[jax.Array]) -> list[tuple[PackedBuffer, list[int]]]:
        """The packed buffers among a run's results, each with the outputs that are its members."""
        found = [(PackedBuffer(results[0], self.shapes), self.outputs)]
        if self._gradients:
            found.append((PackedBuffer(results[-2], self._gradient_shapes), self._gradients))
        return found

    def taken_apart(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        outputs = [*results[1 : -1 - bool(self._gradients)], results[-1]]
        for buffer, members in self.buffers(results):  # The state's outputs come first.
            outputs = _with(outputs, members, buffer.members)
        return outputs


def _without(items: Sequence[Any], positions: list[int]) -> list[Any]:
    dropped = set(positions)
    return [item for position, item in enumerate(items) if position not in dropped]


def _with(others: Sequence[Any], positions: list[int], members: Sequence[Any]) -> list[Any]:
    items = list(others)
    for position, member in zip(positions, members, strict=True):
        items.insert(position, member)
    return items


def choose(graph: RecordedGraph) -> Packing | None:
    by_dtype = collections.defaultdict(list)
    for output, spec in enumerate(graph.inputs[index] for index in graph.donated):
        if packing.is_small(spec):
            by_dtype[spec.dtype].append(output)
    outputs = max(by_dtype.values(), key=len, default=[])
    return Packing(graph, outputs) if len(outputs) >= packing.MIN_MEMBERS else None
