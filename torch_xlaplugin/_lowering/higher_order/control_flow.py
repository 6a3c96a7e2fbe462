"""A branch and a loop that test their condition on the device. Each is one node."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlaplugin._lowering.frontend.tracing import named_checks
from torch_xlaplugin._lowering.higher_order.jax_kernels import Kernel
from torch_xlaplugin._lowering.higher_order.subgraphs import (
    Recording,
    Subgraph,
    UntraceableError,
    recorded,
)
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.graph import Emitted


class _Part:
    """A function of the tensors among `operands`. The others are sizes, which are fixed."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        def record(recording: Recording) -> Subgraph:
            given = [
                recording.placeholder(x, x.requires_grad) if _is_on_device(x) else x
                for x in operands
            ]
            results = recording.run(function, *given)
            if torch.is_grad_enabled() and any(x.requires_grad for x in results):
                raise UntraceableError("it needs a gradient")
            return recording.finish(results)

        self.subgraph, free = recorded(record)
        self.tensors = [*free, *self.subgraph.extras()]
        self.results = list(map(self.subgraph.spec, self.subgraph.outputs))


def _is_on_device(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == "xla"


# Takes the operands and the iteration number. Gives results, and the failure flags of both parts.
Emitter = Callable[[Sequence[Array], Any], Emitted]


def _record(
    name: bytes, body: Callable[..., Any], parts: Sequence[_Part], operands: Sequence[Any]
) -> tuple[torch.Tensor, ...]:
    """`body` takes the operands and an emitter for each part, and gives results and flags."""
    tensors = list(filter(_is_on_device, operands))
    subgraphs, count = [part.subgraph for part in parts], len(tensors)
    found = [named_checks(subgraph.checking) for subgraph in subgraphs]
    middle = count + len(parts[0].tensors)

    def function(arrays: list[Array]) -> Sequence[Array]:
        def emitter(index: int, own: list[Array]) -> Emitter:
            def emit(given: Sequence[Array], iteration: Any) -> Emitted:
                part, free, extras = subgraphs[index], own[:-2], own[-2:]
                known = {part.values[i]: array for i, array in enumerate([*given, *free])}
                outputs, flags = part.emit_iteration(
                    part.graph.nodes, part.outputs, known, extras, iteration
                )
                passed = [jnp.bool(False)] * len(found[1 - index])
                return outputs, [*passed, *flags] if index else [*flags, *passed]

            return emit

        emitters = emitter(0, arrays[count:middle]), emitter(1, arrays[middle:])
        outputs, flags = body(arrays[:count], *emitters)
        checks.forward_all([*found[0], *found[1]], flags)
        return outputs

    identity = repr((name, count, [subgraph.identity for subgraph in subgraphs])).encode()
    kernel = Kernel(identity, function, parts[1].results)
    return tuple(kernel([*tensors, *parts[0].tensors, *parts[1].tensors]))


def cond(predicate: Any, on_true: Any, on_false: Any, operands: Sequence[Any]) -> Any:
    if not _is_on_device(predicate):
        return (on_true if predicate else on_false)(*operands)
    first, second = _Part(on_true, operands), _Part(on_false, operands)
    if first.results != second.results:
        raise UntraceableError("its branches give different shapes")

    def body(arrays: list[Array], if_true: Emitter, if_false: Emitter) -> Any:
        choice, *given = arrays
        return lax.cond(
            choice.reshape(()) != 0, lambda: if_true(given, 0), lambda: if_false(given, 0)
        )

    return _record(b"cond", body, [first, second], [predicate, *operands])


def while_loop(condition: Any, update: Any, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    if not all(map(_is_on_device, carried)):
        raise UntraceableError("it carries a Python number; carry a tensor")
    operands, count = [*carried, *fixed], len(carried)
    test, step = _Part(condition, operands), _Part(update, operands)
    if [step.subgraph.spec(step.subgraph.values[i]) for i in range(count)] != step.results:
        raise UntraceableError("it changes the shape or dtype of what it carries")

    def body(arrays: list[Array], goes_on: Emitter, once: Emitter) -> Any:
        def tested(values: list[Array], earlier: list[Array] | None, number: Array) -> Any:
            (holds,), flags = goes_on([*values, *arrays[count:]], number)
            flags = list(map(jnp.logical_or, flags, earlier)) if earlier else flags
            # After a failed check the values are wrong, and might never end the loop.
            continues = (holds.reshape(()) != 0) & ~jnp.array(flags, bool).any()
            return continues, values, flags, number + 1

        def iterate(state: Any) -> Any:
            return tested(*once([*state[1], *arrays[count:]], state[3]), state[3])

        start = tested(arrays[:count], None, jnp.int64(0))
        return lax.while_loop(lambda state: state[0], iterate, start)[1:3]

    return _record(b"while%d" % count, body, [test, step], operands)
