"""A function of xla tensors, recorded once, to be emitted inside a loop or a branch."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend.tracing import Traced, placeholder, tracing
from torch_xlaplugin._lowering.ir.graph import Emitted, Node
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.ir.specs import Layout

_MAX_REMEMBERED = 256
# The gap between the seeds of successive iterations. An operator's seed differs from its function's
# in the low bits, so a small gap would give one operator the numbers that another had just before.
_SEED_STEP = 0x1E3779B97F4A7C15


class UntraceableError(ValueError):
    """The function can only run in Python. The message continues a sentence about the function."""


def draw_seed() -> torch.Tensor:
    """Draws a seed from the device's generator."""
    return torch.randint(2**63 - 1, (), device="xla")


class Recording(TorchFunctionMode):
    """During `run`, replaces each xla tensor from outside the function with a placeholder."""

    def __init__(self) -> None:
        self.placeholders: list[torch.Tensor] = []
        self.free: dict[int, torch.Tensor] = {}  # Tensors from outside, by placeholder index.
        self._indices: dict[int, int] = {}

    def placeholder(self, like: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            made = placeholder(like, len(self.placeholders)).requires_grad_(requires_grad)
        self.placeholders.append(made)
        return made

    def _inside(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "xla" or not _C.is_from_outside(tensor):
            return tensor
        if id(tensor) not in self._indices:
            index = self._indices[id(tensor)] = len(self.placeholders)
            self.free[index] = tensor
            self.placeholder(tensor, tensor.requires_grad)
        return self.placeholders[self._indices[id(tensor)]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, self._inside, (args, kwargs or {}))
            if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
                check_leaves(tree_leaves(args[0]))
        return func(*args, **kwargs)

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[torch.Tensor]:
        with self:
            results = tree_leaves(function(*arguments))
        if not all(torch.is_tensor(x) and x.device.type == "xla" for x in results):
            raise UntraceableError("it gives a Python number, or a tensor on another device")
        with torch._C.DisableTorchFunction():
            return list(map(self._inside, results))

    def finish(self, results: Sequence[torch.Tensor]) -> "Subgraph":
        launch = _C.graph_of([*results, *self.placeholders])
        if _C.has_read_outside():
            raise UntraceableError("it reaches a tensor from outside in a custom backward pass")
        return Subgraph(launch, [Layout.of(x).spec for x in self.placeholders])


def recorded(record: Callable[[Recording], "Subgraph"]) -> tuple["Subgraph", list[torch.Tensor]]:
    """Returns the subgraph and its tensors from outside, in the order of their placeholders."""
    with tracing():
        subgraph = record(recording := Recording())
    return subgraph, list(recording.free.values())


def check_leaves(results: Iterable[torch.Tensor]) -> None:
    """Refuses outside tensors passed to an `autograd.Function`, which `Recording` cannot see."""
    pending: list[Any] = [x.grad_fn for x in results]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            leaf = getattr(node, "variable", None)
            if leaf is not None and (leaf.device.type != "xla" or _C.is_from_outside(leaf)):
                raise UntraceableError("an autograd.Function in it takes a tensor from outside")
            pending += (source for source, _ in node.next_functions)


# By key: the graph, its first scalars, and which of them have been seen to change.
_known: OrderedDict[bytes, tuple[RecordedGraph, np.ndarray, np.ndarray]] = OrderedDict()


class Subgraph(Traced):
    """Holds no tensor. Whoever emits it passes the arrays of its `extras`."""

    def __init__(self, launch: _C.Launch, placeholders: Sequence[ShapeDtypeStruct]) -> None:
        """The launch's last outputs are the placeholders as the function has left them."""
        self._bits = bits = launch.scalars
        earlier = _known.pop(launch.key, None)
        graph, first, varies = earlier or (RecordedGraph(launch), bits, bits != bits)
        self._varies = varies | (bits != first)
        _known[launch.key] = graph, first, self._varies
        if len(_known) > _MAX_REMEMBERED:
            _known.popitem(last=False)

        super().__init__(launch, graph)
        self.constants = {value: np.asarray(array) for value, array in self.constants.items()}
        self._inputs = {v: ShapeDtypeStruct(x.shape, x.dtype) for v, x in self.constants.items()}
        self._inputs |= {value: placeholders[index] for index, value in self.values.items()}
        count = len(graph.outputs) - len(placeholders)
        self.outputs = graph.outputs[:count]
        left = enumerate(graph.outputs[count:])
        if any(self.values.get(i) != value and placeholders[i].size for i, value in left):
            raise UntraceableError("it changes an argument or a tensor from outside in place")
        if len(self.values) < len(placeholders):
            raise UntraceableError("it takes an empty tensor")
        if graph.collectives:
            raise UntraceableError("it has a collective")
        fixed = self._varies, bits[~self._varies], *self.constants.values()
        described = repr((self._inputs, self.values)).encode()
        self.identity = b"".join([launch.key, described, *(x.tobytes() for x in fixed)])

    def spec(self, value: int) -> Any:
        return self.graph.values[value] if value >= 0 else self._inputs[value]

    def extras(self) -> list[torch.Tensor]:
        """A seed, and the numbers that change. A dummy tensor replaces one that is unused."""
        blank = torch.empty((), dtype=torch.int64, device="xla")
        numbers = torch.from_numpy(self._bits[self._varies])
        return [
            draw_seed() if self.graph.seeds else blank,
            numbers.to("xla") if len(numbers) else blank,
        ]

    @functools.cached_property
    def checking(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.call.checks]

    def needed(
        self, values: Iterable[int], nodes: Iterable[Node] = (), known: Container[int] = ()
    ) -> list[Node]:
        """`nodes`, and those that make `values` and their operands from what is `known`."""
        wanted, numbers, found = set(values), {node.number for node in nodes}, []
        for node in reversed(self.graph.nodes):
            if node.number in numbers or any(v in wanted and v not in known for v in node.results):
                found.append(node)
                wanted.update(node.operands)
        return found[::-1]

    def emit_iteration(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        known: Mapping[int, Array],
        extras: Sequence[Array],
        iteration: Array | int,
    ) -> Emitted:
        seed, numbers = extras
        if self.graph.seeds:
            seed += iteration * _SEED_STEP
        variables = {
            index: lax.bitcast_convert_type(numbers[place], self.graph.scalars[index])
            for place, index in enumerate(np.flatnonzero(self._varies).tolist())
        }
        return self.emit(nodes, outputs, known, seed, variables)
