"""A loop over the rows of tensors as one node, and its backward pass as another.

The body's forward and backward passes are recorded together, and split afterwards. The forward
loop stacks those of its values that the backward loop reads.
"""

import copy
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
    Recording,
    Subgraph,
    UntraceableError,
    check_leaves,
    recorded,
)
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.graph import Node
from torch_xlaplugin._lowering.ir.specs import Layout

Tensors = Sequence[torch.Tensor]
# Takes the carry and a row of each input. Gives the next carry and a row of each result.
Iteration = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _exposed(tensors: Tensors) -> Tensors:
    """Shows the tensors to the `Recording` of an outer loop, from which `apply` would hide them."""
    return [x.view_as(x) for x in tensors] if _C.is_tracing() else tensors


class Scan:
    """Placeholders come in this order: carried, rows, free tensors, gradients of the results."""

    def __init__(
        self, iterate: Iteration, carry: Tensors, xs: Tensors, count: int, recomputes: bool = False
    ) -> None:
        """With `recomputes`, backward keeps only what is carried, and computes the rest again."""
        self._count, self._carried, self._rows = count, len(carry), len(xs)
        self._recomputes = recomputes
        self.flowing: list[int] = []  # The results that have a gradient.
        self.wanted: list[int] = []  # The placeholders that get one.
        self._body, self.free = recorded(functools.partial(self._record, iterate, carry, xs))
        self._operands = len(carry) + len(xs) + len(self.free)
        self._split_nodes()

    def _record(
        self, iterate: Iteration, carry: Tensors, xs: Tensors, recording: Recording
    ) -> Subgraph:
        learns = torch.is_grad_enabled()
        state = [
            recording.placeholder(x, learns and (x.is_floating_point() or x.is_complex()))
            for x in carry
        ]
        rows = [recording.placeholder(x.detach()[0], x.requires_grad) for x in xs]
        results = recording.run(iterate, state, rows)
        carried = results[: len(carry)]
        if [(x.shape, x.dtype) for x in carried] != [(x.shape, x.dtype) for x in carry]:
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

    def _split_nodes(self) -> None:
        body, nodes = self._body, self._body.graph.nodes
        of_grads = {body.values[i] for i in range(self._operands, len(body.values))}
        for node in nodes:
            if not of_grads.isdisjoint(node.operands):
                of_grads.update(node.results)
        early = [node for node in body.checking if of_grads.isdisjoint(node.operands)]
        self._forward = body.needed(body.outputs[: self.results], early)

        # Views, and values that depend only on free tensors, are computed again and not saved.
        varying = {body.values[i] for i in range(self._carried + self._rows)}
        kept = {body.values[i] for i in range(self._carried)}
        for node in self._forward:
            if node.call.random or not varying.isdisjoint(node.operands):
                varying.update(node.results)
                if node.call.computes and not self._recomputes:
                    kept.update(node.results)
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

    def _loop(self, nodes: list[Node], iterate: Any, state: Any, rows: Any, reverse: bool) -> Any:
        """`iterate` also gets the iteration number, and gives failure flags beside its rows."""
        xs = rows, jnp.arange(self._count)
        state, (made, flags) = lax.scan(lambda s, x: iterate(s, *x), state, xs, reverse=reverse)
        checks.forward_all(named_checks(nodes), [failed.any() for failed in flags])
        return state, made

    def forward(self, tensors: Tensors) -> list[torch.Tensor]:
        """Takes the operands and the extras. Gives the results, then the saved values."""
        body, carried, rows = self._body, self._carried, self._carried + self._rows
        outputs = [*body.outputs[: self.results], *self._saved]

        def function(arrays: list[Array]) -> list[Array]:
            def iterate(state: list[Array], row: list[Array], number: Array) -> Any:
                given = enumerate([*state, *row, *arrays[rows:-2]])
                known = {body.values[index]: x for index, x in given}
                made, flags = body.emit_iteration(
                    self._forward, outputs, known, arrays[-2:], number
                )
                return made[:carried], (made[carried:], flags)

            state, made = self._loop(
                self._forward, iterate, arrays[:carried], arrays[carried:rows], False
            )
            return [*state, *made]

        specs = [*map(body.spec, outputs[:carried]), *map(self._stacked, outputs[carried:])]
        return self._kernel(function, "scan", specs)(tensors)

    def backward(self, tensors: Tensors) -> list[torch.Tensor]:
        """Takes operands, extras, `flowing` gradients and saved values. Gives `wanted` ones."""
        body, carried, rows = self._body, self._carried, self._carried + self._rows
        end = self._operands + 2

        def function(arrays: list[Array]) -> list[Array]:
            grads = dict(zip(self.flowing, arrays[end:], strict=False))
            free, extras = arrays[rows : end - 2], arrays[end - 2 : end]

            def iterate(state: Any, own: Any, number: Array) -> Any:
                (handed, sums), (row, of_rows, saved) = state, own
                given = [*row, *free, *((handed | of_rows)[i] for i in self.flowing)]
                known = {body.values[index]: x for index, x in enumerate(given, carried)}
                known |= zip(self._saved, saved, strict=True)
                made, flags = body.emit_iteration(
                    self._backward, body.outputs[self.results :], known, extras, number
                )
                found = dict(zip(self.wanted, made, strict=True))
                handed = {i: found.get(i, jnp.zeros_like(x)) for i, x in handed.items()}
                sums = {i: total + found[i] for i, total in sums.items()}
                row_grads = {i: x for i, x in found.items() if carried <= i < rows}
                return (handed, sums), (row_grads, flags)

            ends = {i for i in (*self.flowing, *self.wanted) if i < carried}
            handed = {i: grads.get(i, jnp.zeros_like(arrays[i])) for i in ends}
            sums = {i: jnp.zeros_like(arrays[i]) for i in self.wanted if i >= rows}
            of_rows = {i: grad for i, grad in grads.items() if i >= carried}
            own = arrays[carried:rows], of_rows, arrays[end + len(grads) :]
            (handed, sums), made = self._loop(self._backward, iterate, (handed, sums), own, True)
            return [(handed | sums | made)[i] for i in self.wanted]

        specs = [Layout.of(tensors[i]).spec for i in self.wanted]
        return self._kernel(function, "scan backward", specs)(tensors)

    def __call__(self, carry: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        results = _Scan.apply(self, *_exposed([*carry, *xs, *self.free]), *self._body.extras())
        return results[: self._carried], results[self._carried :]

    def bare(self) -> "Scan":
        """A copy for programs to keep, which holds no tensor."""
        bare = copy.copy(self)
        bare.free = []
        return bare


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
        identity = repr(("stack", whole)).encode()
        join = Kernel(identity, lambda xs: [packing.join(*xs).reshape(whole.shape)], [whole])
        return join(rows)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        specs = [Layout.of(grad[0]).spec] * len(grad)
        identity, shapes = repr(("unstack", specs)).encode(), [spec.shape for spec in specs]
        split = Kernel(identity, lambda xs: packing.split(xs[0], shapes=shapes), specs)
        return tuple(split([grad]))


def stack(rows: Tensors) -> torch.Tensor:
    """Like `torch.stack`, whose gradients would be views that each need their own kernels."""
    return _Stack.apply(*_exposed(rows))
