"""Which argument of `main` each placeholder of an exported graph stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch_xlaplugin._export import trees
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES
from torch_xlaplugin_loader._program import Spec, Weight
from torch_xlaplugin_loader._trees import Tree

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def spec_of(value: Any, where: str) -> Spec:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The program takes a tensor as {where}, but got {type(value).__name__}.")
    if value.dtype not in JAX_DTYPES or value.layout != torch.strided:
        kind = value.dtype if value.layout == torch.strided else value.layout
        raise TypeError(f"StableHLO has no type for {where}, which is {kind}.")
    return Spec(tuple(value.shape), JAX_DTYPES[value.dtype])


def placeholder_values(exported: ExportedProgram) -> dict[fx.Node, Any]:
    """The value, usually a fake tensor, that each placeholder was traced with."""
    return {node: node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def share_memory(values: Iterable[Any]) -> bool:
    storages = [_storage(value) for value in values if isinstance(value, torch.Tensor)]
    return len(set(storages)) < len(storages)


class Arguments:
    """The arguments of `main`: each weight once, even if it is tied, and then the input tensors.

    `examples` are the flat inputs that the program was traced with, if it still has them.
    """

    def __init__(self, exported: ExportedProgram, examples: Sequence[Any]) -> None:
        self.weights: list[Weight] = []
        self.tensors: list[torch.Tensor] = []  # Real weights, then fake inputs.
        self.leaves: list[Tree] = []  # One for each of the user's inputs.
        self._traced = placeholder_values(exported)
        self._sources: dict[fx.Node, int] = {}
        self._known: dict[Any, int] = {}

        inputs = []
        for node, spec in zip(self._traced, exported.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                inputs.append(node)
            elif spec.kind not in _WEIGHTS:
                raise NotImplementedError(
                    f"The program takes {node.name!r}, which stands for a side effect or a script "
                    "object. StableHLO has neither."
                )
            elif (name := str(spec.target)) in exported.state_dict:
                self._add_weight(node, name, exported.state_dict[name], spec.kind.name.lower())
            else:
                self._add_weight(node, name, exported.constants[name], "constant")
        # torch.export traces a tensor that it is given twice as one input, and ignores the other.
        for node, example in zip(inputs, examples or inputs, strict=True):
            if isinstance(value := self._traced[node], torch.Tensor):
                index = self._add(node, id(example), value) - len(self.weights)
                self.leaves.append({"kind": "array", "index": index})
            else:
                self.leaves.append(trees.constant(value))
        self.inputs = self.tensors[len(self.weights) :]

    def _add(self, node: fx.Node, identity: Any, tensor: torch.Tensor) -> int:
        index = self._sources[node] = self._known.setdefault(identity, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(tensor)
        return index

    def _add_weight(self, node: fx.Node, name: str, x: Any, kind: str) -> None:
        spec = spec_of(x, f"the weight {name!r}")
        view = _storage(x), x.storage_offset(), x.stride(), x.is_conj(), x.is_neg(), spec
        if (index := self._add(node, view, x)) == len(self.weights):
            self.weights.append(Weight([], kind, spec))
        self.weights[index].names.append(name)

    def for_graph(self, tensors: Sequence[Any]) -> list[Any]:
        return [
            tensors[self._sources[node]] if node in self._sources else traced
            for node, traced in self._traced.items()
        ]

    def updated(self, kind: OutputKind, target: str) -> int:
        """The index of the argument that a mutation output of the graph overwrites."""
        if kind is OutputKind.USER_INPUT_MUTATION:
            return next(index for node, index in self._sources.items() if node.name == target)
        if kind not in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise NotImplementedError(f"A program with a {kind.name} output cannot be exported.")
        index = next(i for i, weight in enumerate(self.weights) if target in weight.names)
        others = self.tensors[:index] + self.tensors[index + 1 : len(self.weights)]
        if _storage(self.tensors[index]) in map(_storage, others):
            raise NotImplementedError(
                f"The program changes {target!r}, which shares memory with another weight. Clone "
                "one of them."
            )
        return index
