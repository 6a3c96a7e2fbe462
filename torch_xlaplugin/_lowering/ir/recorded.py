"""A graph that the C++ recorder has cut, decoded from its key."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from itertools import islice

import numpy as np
from jax import ShapeDtypeStruct

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir import storage
from torch_xlaplugin._lowering.ir.call import Call, Scalars
from torch_xlaplugin._lowering.ir.checks import Check
from torch_xlaplugin._lowering.ir.graph import Graph, Node

COLLECTIVE = "xlaplugin::collective"


class RecordedGraph:
    """Holds structure only, so one object serves every launch with its key."""

    def __init__(self, launch: _C.Launch) -> None:
        # Holding the signatures keeps their ids, and so the key, valid.
        self._signatures = launch.signatures()
        self.nodes: list[Node] = []
        self.values: list[ShapeDtypeStruct] = []
        self.scalars: list[np.dtype] = []
        self.seeds: list[int] = []  # Which of the scalars are random seeds.
        self.varying: list[int] = []  # Which scalars are sure to change from step to step.
        self.checks: list[tuple[int, Check]] = []  # With the index of the node.

        words = iter(np.frombuffer(launch.key, np.int32)[1:].tolist())
        calls: dict[int, Call | storage.Access] = {}
        inputs: dict[int, ShapeDtypeStruct] = {}
        for index, signature in enumerate(self._signatures):
            if (ident := next(words)) not in calls:
                calls[ident] = signature.call or storage.decode(signature.access)
            call = calls[ident]
            operands = list(islice(words, len(call.operands)))
            inputs |= {~v: spec for v, spec in zip(operands, call.operands, strict=True) if v < 0}
            first = len(self.scalars)
            self.scalars += call.scalars
            results = range(len(self.values), len(self.values) + len(call.results))
            self.values += call.results
            self.nodes.append(Node(index, call, operands, results, slice(first, len(self.scalars))))
            self.seeds += [len(self.scalars) - 1] if call.random else []
            self.varying += [first + position for position in call.varying]
            self.checks += [(index, check) for check in call.checks]
        self.collectives = [node for node in self.nodes if node.call.name == COLLECTIVE]
        self.deterministic = any(isinstance(c, Call) and c.deterministic for c in calls.values())
        self.inputs = [inputs[index] for index in sorted(inputs)]
        self.outputs = list(islice(words, next(words)))
        self.donated = list(islice(words, next(words)))

    @property
    def exact(self) -> "RecordedGraph":
        """The graph as it was recorded, before any padding."""
        return self

    @functools.cached_property
    def hash(self) -> str:
        """Names the structure. Unlike the key, it is the same in every process."""
        calls = {id(node.call): node.call for node in self.nodes}
        texts = {
            ident: repr((call.name, getattr(call, "arguments", None) or vars(call).get("view")))
            for ident, call in calls.items()
        }
        nodes = [(texts[id(node.call)], node.operands) for node in self.nodes]
        inputs = [(spec.shape, spec.dtype) for spec in self.inputs]
        described = repr((nodes, inputs, self.outputs, self.donated))
        return hashlib.blake2b(described.encode(), digest_size=16).hexdigest()

    @functools.cached_property
    def makers(self) -> list[int]:
        """For each value, the index of its node."""
        return [index for index, node in enumerate(self.nodes) for _ in node.results]

    def before(self, end: int, outputs: Sequence[int]) -> "RecordedGraph":
        """The first `end` nodes, with some of their values as outputs. It overwrites nothing."""
        part = copy.copy(self)
        part.nodes, part.outputs, part.donated = self.nodes[:end], list(outputs), []
        part.collectives = [node for node in self.collectives if node.number < end]
        return part

    def constants(self, bits: np.ndarray) -> list[np.generic]:
        """The scalars of a launch as numbers."""
        return [word.view(dtype) for word, dtype in zip(bits, self.scalars, strict=True)]

    def bind(self, scalars: Scalars, numbered: bool = False) -> Graph:
        return Graph(self.nodes, self.outputs, scalars, numbered)
