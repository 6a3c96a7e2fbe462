"""A cut graph, decoded from its key, and the walk that lowers it."""

import contextlib
import copy
import functools
import hashlib
import re
from collections.abc import Sequence
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import chains, native, recomputation, storage
from torch_xlaplugin._lowering.arithmetic_guards import settled
from torch_xlaplugin._lowering.call import Call, Scalars
from torch_xlaplugin._lowering.checks import Check
from torch_xlaplugin._lowering.collectives import COLLECTIVE
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.spoilage import Spoilage

# These end in a library's kernel, or start with one, and nothing is rewritten across that.
_GIVE_PRODUCTS = re.compile(r"aten::(b?mm|convolution(_backward)?|_scaled_dot_product_.*)")
_TAKE_FACTORS = re.compile(rf"{_GIVE_PRODUCTS.pattern}|aten::(addmm|baddbmm)")


def _is_large_sum(call: Call) -> bool:
    """Its operand is stored before it is summed, and a guard would store it a second time."""
    if call.name != "aten::sum" or not (call.operands and call.results):
        return False
    return call.operands[0].size > max(native.MAX_SMALL_SUM, 32 * call.results[0].size)


_choose = jax.jit(jax.lax.select)


class Graph:
    """Holds structure only, so one object serves every launch with its key."""

    def __init__(self, launch: _C.Launch) -> None:
        # Holding the signatures keeps their ids, and so the key, valid.
        self._signatures = launch.signatures()
        self.nodes: list[Node] = []
        self.values: list[ShapeDtypeStruct] = []
        self.scalars: list[np.dtype] = []
        self.seeds: list[int] = []  # Which of the scalars are random seeds.
        self.varying: list[int] = []  # Which are sure to change from step to step.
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
            self.nodes.append(Node(call, operands, results, slice(first, len(self.scalars))))
            self.seeds += [len(self.scalars) - 1] if call.random else []
            self.varying += [first + position for position in call.varying]
            self.checks += [(index, check) for check in call.checks]
        self.collectives = [node for node in self.nodes if node.call.name == COLLECTIVE.name()]
        self.deterministic = any(isinstance(c, Call) and c.deterministic for c in calls.values())
        self.inputs = [inputs[index] for index in sorted(inputs)]
        self.outputs = list(islice(words, next(words)))
        self.donated = list(islice(words, next(words)))
        self.spoilage = Spoilage(self.nodes, self.outputs)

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

    def before(self, end: int, outputs: Sequence[int]) -> "Graph":
        """The first `end` nodes, with some of their values as outputs. It overwrites nothing."""
        part = copy.copy(self)
        part.nodes, part.outputs, part.donated = self.nodes[:end], list(outputs), []
        part.spoilage = Spoilage(part.nodes, part.outputs)
        return part

    def constants(self, bits: np.ndarray) -> list[np.generic]:
        """The scalars of a launch as numbers."""
        return [word.view(dtype) for word, dtype in zip(bits, self.scalars, strict=True)]

    def emit(
        self,
        inputs: Sequence[Array],
        scalars: Scalars,
        numbered: bool = False,
        guarded: bool = True,
    ) -> tuple[list[Array], list[Array]]:
        """The outputs, and a failure flag for each of `checks`.

        With `numbered`, each operation's name holds the index of its node. Lines and scopes stay
        out of programs: they differ between launches, and a capture looks them up by that index.
        """
        values: list[Array] = []
        failures: list[Array] = []
        # Values that are the bare result of arithmetic. Their readers get them settled.
        unsettled: set[int] = set()
        settle = functools.cache(lambda value: settled(values[value]))
        to_store = chains.ends(self.nodes, _TAKE_FACTORS) if guarded else set()
        barriers = recomputation.barriers(self.nodes, _TAKE_FACTORS) if guarded else {}

        def look_up(references: list[int]) -> list[Array]:
            return [values[v] if v >= 0 else inputs[~v] for v in references]

        @functools.cache
        def any_failed(after: int) -> Array:
            last = self.spoilage.checking[after - 1]
            pairs = zip(self.checks, failures, strict=False)
            return jnp.stack([f for (n, _), f in pairs if n <= last]).any()

        for index, node in enumerate(self.nodes):
            call, operands = node.call, look_up(node.operands)
            if held := barriers.get(index):
                passed = dict(zip(held, native.barrier(look_up(held)), strict=True))
                operands = [passed.get(v, x) for v, x in zip(node.operands, operands, strict=True)]
                values[held[-1]] = passed[held[-1]]  # A barrier does not wait for what is unused.
            if isinstance(call, storage.Restore):
                chooses = self.spoilage.is_worthwhile(node.operands[0], call)
                values += [_choose(any_failed(call.after), *operands)] if chooses else operands[1:]
                continue
            with jax.named_scope(f"node{index}") if numbered else contextlib.nullcontext():
                if isinstance(call, Call):
                    computes = not _GIVE_PRODUCTS.fullmatch(call.name)
                    if not (_TAKE_FACTORS.fullmatch(call.name) or _is_large_sum(call)):
                        pairs = zip(node.operands, operands, strict=True)
                        operands = [settle(v) if v in unsettled else x for v, x in pairs]
                else:
                    computes = any(v in unsettled for v in node.operands)
                results, failed = call.emit(operands, scalars[node.scalars])
            if computes and guarded:
                unsettled |= set(node.results)
            pairs = zip(node.results, results, strict=True)
            values += [chains.stored(x) if v in to_store else x for v, x in pairs]
            failures += failed
        return look_up(self.outputs), failures
