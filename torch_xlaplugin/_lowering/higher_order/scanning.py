"""A loop over the rows of tensors as one node, and its backward pass as another.

The body's forward and backward passes are recorded together, and parted afterwards. The forward
loop stacks what the backward one reads of its values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import packing
from torch_xlaplugin._lowering.frontend.tracing import named_checks
from torch_xlaplugin._lowering.higher_order.jax_kernels import Kernel
from torch_xlaplugin._lowering.higher_order.subgraphs import (
    SEED_STEP,
    Recording,
    Subgraph,
    UntraceableError,
    check_leaves,
    recorded,
)
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.graph import Node
from torch_xlaplugin._lowering.ir.specs import Layout

Tensors = Sequence[torch.Tensor]
# From what is carried and a row of each tensor: what to carry on, and the rows of the results.
Turn = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _seen(tensors: Tensors) -> Tensors:
    """By the recording of an outer loop, which `apply` would hide them from."""
    return [x.view_as(x) for x in tensors] if _C.is_tracing() else tensors


class Scan:
    """Placeholders come in this order: carried, rows, free tensors, gradients of the results."""

    def __init__(
        self, turn: Turn, carry: Tensors, xs: Tensors, count: int, recomputes: bool = False
    ) -> None:
        """With `recomputes`, backward keeps only what is carried, and computes the rest again."""
        self._count, self._carried, self._rows = count, len(carry), len(xs)
        self._recomputes = recomputes
        self.flowing: list[int] = []  # The results that have a gradient.
        self.wanted: list[int] = []  # The placeholders that get one.
        self._body, free = recorded(functools.partial(self._record, turn, carry, xs))
        self.free = free
        self._operands = len(carry) + len(xs) + len(free)
        self._part()

    def _record(self, turn: Turn, carry: Tensors, xs: Tensors, recording: Recording) -> Subgraph:
        learns = torch.is_grad_enabled()
        state = [
            recording.placeholder(x, learns and (x.is_floating_point() or x.is_complex()))
            for x in carry
        ]
        rows = [recording.placeholder(x.detach()[0], x.requires_grad) for x in xs]
        results = recording.run(turn, state, rows)
        if [(x.shape, x.dtype) for x in results[: len(carry)]] != [
            (x.shape, x.dtype) for x in carry
        ]:
            raise UntraceableError("it changes the shape or dtype of what it carries")
        self.results = len(results)
        check_leaves(results)
        if not (learns and any(x.requires_grad for x in (*carry, *xs, *recording.free.values()))):
            return recording.finish(results)

        self.flowing = [i for i, x in enumerate(results) if x.requires_grad]
        sources = {i: x for i, x in enumerate(recording.placeholders) if x.requires_grad}
        outputs = [results[i] for i in self.flowing]
        given = list(map(recording.placeholder, outputs))
        grads = outputs and torch.autograd.grad(
            outputs, [*sources.values()], given, allow_unused=True
        )
        found = {i: grad for i, grad in zip(sources, grads, strict=False) if grad is not None}
        self.wanted = list(found)
        return recording.finish([*results, *found.values()])

    def _part(self) -> None:
        body, nodes = self._body, self._body.graph.nodes
        of_grads = {body.values[i] for i in range(self._operands, len(body.values))}
        for node in nodes:
            if not of_grads.isdisjoint(node.operands):
                of_grads.update(node.results)
        early = [node for node in body.checking if of_grads.isdisjoint(node.operands)]
        self._forward = body.needed(body.outputs[: self.results], early)

        # A view costs nothing to take again, and what only free tensors give is the same each turn.
        varying = {body.values[i] for i in range(self._carried + self._rows)}
        kept = {body.values[i] for i in range(self._carried)}
        for node in self._forward:
            if node.call.random or not varying.isdisjoint(node.operands):
                varying.update(node.results)
                kept.update(
                    node.results if isinstance(node.call, Call) and not self._recomputes else ()
                )
        grads = body.outputs[self.results :]
        late = [node for node in body.checking if not of_grads.isdisjoint(node.operands)]
        self._backward = body.needed(grads, late, kept)
        self._saved = sorted(
            kept & {*grads, *(v for node in self._backward for v in node.operands)}
        )
        first = {node.number for node in self._forward}
        if any(node.call.random and node.number not in first for node in self._backward):
            raise UntraceableError("it draws random numbers in its backward pass")

    def _kernel(
        self, function: Callable[[list[Array]], Any], name: str, results: Sequence[Any]
    ) -> Kernel:
        layout = self._count, self._carried, self._rows, self.results, self._recomputes
        described = name, layout, self.flowing, self.wanted
        return Kernel(repr(described).encode() + self._body.identity, function, results)

    def _stacked(self, value: int) -> ShapeDtypeStruct:
        spec = self._body.spec(value)
        return ShapeDtypeStruct((self._count, *spec.shape), spec.dtype)

    def _loop(self, nodes: list[Node], turn: Any, state: Any, rows: Any, reverse: bool) -> Any:
        """`turn` also gets its number. It gives its flags beside the rows that it makes."""
        numbered = rows, jnp.arange(self._count)
        state, (made, flags) = lax.scan(
            lambda s, row: turn(s, *row), state, numbered, reverse=reverse
        )
        for check, failed in zip(named_checks(nodes), flags, strict=True):
            checks.forward(check, failed.any())
        return state, made

    def _emit(
        self, nodes: list[Node], outputs: list[int], known: Any, extras: Any, number: Array
    ) -> Any:
        seed = extras[0] + number * SEED_STEP if self._body.graph.seeds else extras[0]
        return self._body.emit(nodes, outputs, known, seed, self._body.variables(extras[1]))

    def forward(self, tensors: Tensors) -> list[torch.Tensor]:
        """From the operands and the extras, the results and what is saved."""
        body, carried, rows = self._body, self._carried, self._carried + self._rows
        outputs = [*body.outputs[: self.results], *self._saved]

        def function(arrays: list[Array]) -> list[Array]:
            def turn(state: list[Array], row: list[Array], number: Array) -> Any:
                given = enumerate([*state, *row, *arrays[rows:-2]])
                known = {body.values[index]: x for index, x in given}
                made, flags = self._emit(self._forward, outputs, known, arrays[-2:], number)
                return made[:carried], (made[carried:], flags)

            state, made = self._loop(
                self._forward, turn, arrays[:carried], arrays[carried:rows], False
            )
            return [*state, *made]

        specs = [*map(body.spec, outputs[:carried]), *map(self._stacked, outputs[carried:])]
        return self._kernel(function, "scan", specs)(tensors)

    def backward(self, tensors: Tensors) -> list[torch.Tensor]:
        """From the operands, the extras, the flowing gradients and what is saved: those wanted."""
        body, carried, rows = self._body, self._carried, self._carried + self._rows
        end = self._operands + 2

        def function(arrays: list[Array]) -> list[Array]:
            grads = dict(zip(self.flowing, arrays[end:], strict=False))
            free, extras = arrays[rows : end - 2], arrays[end - 2 : end]

            def turn(state: Any, own: Any, number: Array) -> Any:
                (handed, sums), (row, of_rows, saved) = state, own
                given = [*row, *free, *((handed | of_rows)[i] for i in self.flowing)]
                known = {body.values[index]: x for index, x in enumerate(given, carried)}
                known |= zip(self._saved, saved, strict=True)
                made, flags = self._emit(
                    self._backward, body.outputs[self.results :], known, extras, number
                )
                found = dict(zip(self.wanted, made, strict=True))
                handed = {i: found.get(i, jnp.zeros_like(x)) for i, x in handed.items()}
                sums = {i: total + found[i] for i, total in sums.items()}
                return (handed, sums), (
                    {i: x for i, x in found.items() if carried <= i < rows},
                    flags,
                )

            ends = {i for i in (*self.flowing, *self.wanted) if i < carried}
            handed = {i: grads.get(i, jnp.zeros_like(arrays[i])) for i in ends}
            sums = {i: jnp.zeros_like(arrays[i]) for i in self.wanted if i >= rows}
            of_rows = {i: grad for i, grad in grads.items() if i >= carried}
            own = arrays[carried:rows], of_rows, arrays[end + len(grads) :]
            (handed, sums), made = self._loop(self._backward, turn, (handed, sums), own, True)
            return [(handed | sums | made)[i] for i in self.wanted]

        specs = [Layout.of(tensors[i]).spec for i in self.wanted]
        return self._kernel(function, "scan backward", specs)(tensors)

    def __call__(self, carry: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        results = _Scan.apply(self, *_seen([*carry, *xs, *self.free]), *self._body.extras())
        return results[: self._carried], results[self._carried :]

    def bare(self) -> "Scan":
        """A copy for programs to keep, which holds no tensor."""
        twin = object.__new__(Scan)
        vars(twin).update(vars(self), free=[])
        return twin


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: Scan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.scan, ctx.count = scan.bare(), len(tensors)
        made = ctx.scan.forward(tensors)
        results = made[: scan.results]
        ctx.save_for_backward(*tensors, *made[scan.results :])
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in scan.flowing))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scan, tensors = ctx.scan, ctx.saved_tensors
        given = [*tensors[: ctx.count], *(grads[i] for i in scan.flowing), *tensors[ctx.count :]]
        found = dict(zip(scan.wanted, scan.backward(given), strict=True))
        return None, *map(found.get, range(ctx.count))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *rows: torch.Tensor) -> torch.Tensor:
        spec = Layout.of(rows[0]).spec
        whole = ShapeDtypeStruct((len(rows), *spec.shape), spec.dtype)
        return Kernel(
            repr(("stack", whole)).encode(),
            lambda arrays: [packing.join(*arrays).reshape(whole.shape)],
            [whole],
        )(rows)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        specs = [Layout.of(grad[0]).spec] * len(grad)
        return tuple(
            Kernel(
                repr(("unstack", specs)).encode(),
                lambda arrays: packing.split(arrays[0], shapes=[spec.shape for spec in specs]),
                specs,
            )([grad])
        )


def stack(rows: Tensors) -> torch.Tensor:
    """The gradients of `torch.stack` would be views, each with kernels of its own to compile."""
    return _Stack.apply(*_seen(rows))
