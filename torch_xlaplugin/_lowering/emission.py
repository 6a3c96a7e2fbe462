"""The walk that turns a graph's nodes into JAX calls."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from torch_xlaplugin._lowering import (
    chains,
    denormals,
    elements,
    loops,
    manual,
    packing,
    partial_writes,
    recomputation,
)
from torch_xlaplugin._lowering.barrier import barrier
from torch_xlaplugin._lowering.call import Call, Scalars
from torch_xlaplugin._lowering.collectives import COLLECTIVE
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.ops._common import MAX_SMALL_SUM
from torch_xlaplugin._lowering.rounding import settled

# These end in a library's kernel, or start with one, and nothing is rewritten across that.
_GIVE_PRODUCTS = re.compile(r"aten::(b?mm|convolution(_backward)?|_scaled_dot_product_.*)")
_TAKE_FACTORS = re.compile(rf"{_GIVE_PRODUCTS.pattern}|aten::(addmm|baddbmm)")

_stored = jax.jit(chains.stored)


def _is_large_sum(call: Call) -> bool:
    """Its operand is stored before it is summed, and a guard would store it a second time."""
    if call.name != "aten::sum" or not (call.operands and call.results):
        return False
    return call.operands[0].size > max(MAX_SMALL_SUM, 32 * call.results[0].size)


class Walk(NamedTuple):
    numbered: bool = False
    guarded: bool = True

    def emit(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        known: Mapping[int, Array],
        scalars: Scalars,
    ) -> tuple[list[Array], list[Array]]:
        values: dict[int, Array | loops.Row] = dict(known)
        failures: list[Array] = []
        # Values that are the bare result of arithmetic. Their readers get them settled.
        unsettled: set[int] = set()
        array = lambda value: loops.array_of(values[value])  # noqa: E731
        settle = functools.cache(lambda value: settled(array(value)))

        parts: Sequence[Node | loops.Loop] = nodes
        to_store: set[int] = set()
        barriers: dict[int, list[int]] = {}
        on_shards = manual.readers(nodes)
        stops, needless = partial_writes.stops(nodes if self.guarded and not on_shards else [])
        if self.guarded:
            scalars = list(map(denormals.unfolded, scalars))
            nodes, same = loops.without_repeated_reads(nodes, scalars)
            outputs = [same.get(value, value) for value in outputs]
            to_store = chains.ends(nodes, _TAKE_FACTORS)
            barriers = recomputation.barriers(nodes, _TAKE_FACTORS)

            def is_fixed(node: Node) -> bool:
                is_ordered = node.number in barriers or node.call.name == COLLECTIVE.name()
                is_stopped = node.number in stops or not needless.isdisjoint(node.results)
                return is_ordered or is_stopped or bool(on_shards)

            held = [value for group in (*barriers.values(), *stops.values()) for value in group]
            parts = list(loops.find(nodes, [*outputs, *held], is_fixed))

        alone = [part for part in parts if isinstance(part, Node)]
        singly = {*outputs, *(value for node in alone for value in node.operands)}
        picks = elements.reads(alone, scalars) if self.guarded and not on_shards else {}

        @functools.cache
        def elements_of(value: int) -> list[Array]:
            return packing.elements(settle(value) if value in unsettled else array(value))

        for node in parts:
            if isinstance(node, loops.Loop):
                body = functools.partial(self.emit, node.body)
                made, failed = loops.emit(node, values, scalars, body, singly)
                values |= made
                failures += failed
                continue
            call, operands = node.call, list(map(array, node.operands))
            if group := barriers.get(node.number):
                passed = dict(zip(group, barrier(*map(array, group)), strict=True))
                operands = [passed.get(v, x) for v, x in zip(node.operands, operands, strict=True)]
                values[group[-1]] = passed[group[-1]]  # A barrier does not wait for what is unused.
            if not needless.isdisjoint(node.results):
                values[node.results[0]] = operands[-1]
                continue
            if node.number in picks:
                values[node.results[0]] = elements_of(node.operands[0])[picks[node.number]]
                continue
            scope = jax.named_scope(f"node{node.number}")
            with scope if self.numbered else contextlib.nullcontext():
                if isinstance(call, Call):
                    computes = not _GIVE_PRODUCTS.fullmatch(call.name)
                    if not (_TAKE_FACTORS.fullmatch(call.name) or _is_large_sum(call)):
                        pairs = zip(node.operands, operands, strict=True)
                        operands = [settle(v) if v in unsettled else x for v, x in pairs]
                else:
                    computes = any(v in unsettled for v in node.operands)
                if factors := on_shards.get(node.number):
                    results, failed = manual.emit(node, factors, operands, scalars[node.scalars])
                elif self.guarded and partial_writes.is_one(node):
                    flags = list(map(array, stops[node.number])) if node.number in stops else None
                    results, failed = partial_writes.emit(
                        node, operands, scalars[node.scalars], flags
                    )
                else:
                    results, failed = call.emit(operands, scalars[node.scalars])
            if computes and self.guarded:
                unsettled |= set(node.results)
            pairs = zip(node.results, results, strict=True)
            values |= {v: _stored(x) if v in to_store else x for v, x in pairs}
            failures += failed
        return list(map(array, outputs)), failures
