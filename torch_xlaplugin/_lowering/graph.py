"""A cut graph, decoded from its key, and the walk that lowers it."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from torch_xlaplugin._extension import _C
from torch_xlaplugin._lowering import storage
from torch_xlaplugin._lowering.call import Call
from torch_xlaplugin._lowering.checks import Check
from torch_xlaplugin._lowering.collectives import COLLECTIVE

# Lowerings select on these values, so XLA has to see them; together they cannot overflow.
_TRANSPARENT = frozenset({0, 1, -1, 0.5, -0.5, 2, 3})


def _kept_apart(scalars: Sequence[Any]) -> list[Any]:
    """Hides float constants from XLA, which would turn `x * 1e20 * 1e20` into `x * inf`."""
    hidden = functools.cache(jax.lax.optimization_barrier)
    return [hidden(s) if isinstance(s, float) and s not in _TRANSPARENT else s for s in scalars]


class Node(NamedTuple):
    call: Call | storage.Access
    operands: list[int]  # Values count up from 0 in node order. Input i is ~i.
    scalars: slice


class Graph:
    """Holds structure only, so one object serves every launch with its key."""

    def __init__(self, launch: _C.Launch) -> None:
        # Holding the signatures keeps their ids, and so the key, valid.
        self._signatures = launch.signatures()
        self.nodes: list[Node] = []
        self.scalars: list[np.dtype] = []
        self.seeds: list[int] = []  # Which of the scalars are random seeds.
        self.varying: list[int] = []  # Which are sure to change from step to step.
        self.checks: list[tuple[int, Check]] = []  # With the index of the node.

        words = iter(np.frombuffer(launch.key, np.int32)[1:].tolist())
        calls: dict[int, Call | storage.Access] = {}
        inputs: dict[int, jax.ShapeDtypeStruct] = {}
        for index, signature in enumerate(self._signatures):
            if (ident := next(words)) not in calls:
                calls[ident] = signature.call or storage.decode(signature.access)
            call = calls[ident]
            operands = list(islice(words, len(call.operands)))
            inputs |= {~v: spec for v, spec in zip(operands, call.operands, strict=True) if v < 0}
            first = len(self.scalars)
            self.scalars += call.scalars
            self.nodes.append(Node(call, operands, slice(first, len(self.scalars))))
            self.seeds += [len(self.scalars) - 1] if call.random else []
            self.varying += [first + position for position in call.varying]
            self.checks += [(index, check) for check in call.checks]
        self.collectives = [node for node in self.nodes if node.call.name == COLLECTIVE.name()]
        self.deterministic = any(isinstance(c, Call) and c.deterministic for c in calls.values())
        self.inputs = [inputs[index] for index in sorted(inputs)]
        self.outputs = list(islice(words, next(words)))
        self.donated = list(islice(words, next(words)))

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

    def constants(self, bits: np.ndarray) -> list[Any]:
        """The scalars of a launch as numbers."""
        return [word.view(dtype) for word, dtype in zip(bits, self.scalars, strict=True)]

    def emit(
        self, inputs: Sequence[Any], scalars: Sequence[Any], numbered: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, and a failure flag for each of `checks`.

        With `numbered`, each operation's name holds the index of its node. Lines and scopes stay
        out of programs: they differ between launches, and a capture looks them up by that index.
        """
        values: list[Any] = []
        failures: list[Any] = []
        apart = _kept_apart(scalars)

        def look_up(references: list[int]) -> list[Any]:
            return [values[v] if v >= 0 else inputs[~v] for v in references]

        for index, node in enumerate(self.nodes):
            with jax.named_scope(f"node{index}") if numbered else contextlib.nullcontext():
                # Random values have no eager ones to match, and folding spares each GPU thread
                # dropout's arithmetic on its probability, in float64.
                own = (scalars if node.call.random else apart)[node.scalars]
                results, failed = node.call.emit(look_up(node.operands), own)
            values += results
            failures += failed
        return look_up(self.outputs), failures

    def spread(
        self, from_inputs: dict[int, Exception], from_nodes: dict[int, Exception]
    ) -> Iterable[tuple[int, Exception]]:
        """The outputs that depend on a failed input or node, each with the earliest error."""
        errors = {~index: error for index, error in from_inputs.items()}
        first = 0
        for index, node in enumerate(self.nodes):
            inherited = (errors[v] for v in node.operands if v in errors)
            end = first + len(node.call.results)
            if (error := next(inherited, from_nodes.get(index))) is not None:
                # A collective's last result is its token, which bad data leaves intact.
                last = end - (node.call.name == COLLECTIVE.name())
                errors |= dict.fromkeys(range(first, last), error)
            first = end
        return [(index, errors[v]) for index, v in enumerate(self.outputs) if v in errors]
