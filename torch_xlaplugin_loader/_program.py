"""An exported program, without the values of its weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from torch_xlaplugin_loader import _bytecode, _trees


class Dimension(NamedTuple):
    """A dynamic dimension of an input: `times * size + plus`. Each call decides the named size."""

    size: str
    times: int
    plus: int

    def __repr__(self) -> str:
        times = f"{self.times} * " if self.times != 1 else ""
        return f"{times}{self.size}{f' + {self.plus}' if self.plus else ''}"


class Range(NamedTuple):
    min: int
    max: int | None


Size = int | Dimension | None  # None is a dynamic size of an output.


class Spec(NamedTuple):
    shape: tuple[Any, ...]  # Each item is a `Size`.
    dtype: np.dtype

    def at(self, sizes: Mapping[str, int]) -> "Spec":
        """An input's spec with the values of `sizes` put in for its dynamic sizes."""
        shape = (n if isinstance(n, int) else n.times * sizes[n.size] + n.plus for n in self.shape)
        return Spec(tuple(shape), self.dtype)

    def check(self, found: "Spec", where: str, sizes: dict[str, int] | None = None) -> None:
        """Raises unless `found` fits. Adds to `sizes` the dynamic sizes that `found` decides."""
        if found.dtype != self.dtype:
            raise TypeError(f"The program takes {where} in {self.dtype}, but got {found.dtype}.")
        sizes = {} if sizes is None else sizes
        for n, given in zip(self.shape, found.shape, strict=False):
            if isinstance(n, Dimension):
                sizes.setdefault(n.size, (given - n.plus) // n.times)
        if len(found.shape) != len(self.shape) or found.shape != self.at(sizes).shape:
            decided = "".join(f", where {name} is {size}" for name, size in sizes.items())
            raise ValueError(
                f"The program takes {where} in the shape {list(self.shape)}{decided}, but got "
                f"{list(found.shape)}. Only sizes that were exported as dynamic_shapes can vary."
            )


class Weight(NamedTuple):
    names: list[str]  # Several, if it is tied.
    kind: str  # "parameter", "buffer", or "constant" for one that `state_dict` lacks.
    spec: Spec


class Check(NamedTuple):
    error: str  # The name of an exception.
    message: str


SEED = Spec((), np.dtype(np.int64))


@dataclass(frozen=True)
class Program:
    """`main` takes the weights, the inputs, and a seed if the program is `random`.

    It gives the outputs, a new value for each argument in `updates`, and then, if there are
    `checks`, a vector with a flag for each that is true if it failed.
    """

    bytecode: bytes
    weights: list[Weight]
    inputs: list[Spec]
    random: bool
    outputs: list[Spec]
    updates: list[int]
    checks: list[Check]
    args: _trees.Tree
    kwargs: _trees.Tree
    result: _trees.Tree
    sizes: dict[str, Range]  # The dynamic sizes, by name.

    @property
    def arguments(self) -> list[Spec]:
        return [*(weight.spec for weight in self.weights), *self.inputs, *[SEED] * self.random]

    @property
    def results(self) -> list[Spec]:
        arguments = self.arguments
        flags = [Spec((len(self.checks),), np.dtype(bool))] if self.checks else []
        return [*self.outputs, *(arguments[index] for index in self.updates), *flags]

    def at(self, shapes: Sequence[Sequence[int]]) -> "Program":
        """The program specialised to inputs of these shapes, which `bind` has accepted."""
        if not self.sizes:
            return self
        inputs = [Spec(tuple(shape), x.dtype) for shape, x in zip(shapes, self.inputs, strict=True)]
        fixed = replace(self, inputs=inputs, sizes={})
        bytecode, found = _bytecode.refined(self.bytecode, fixed.arguments)
        outputs = [Spec(shape, x.dtype) for shape, x in zip(found, self.outputs, strict=False)]
        return replace(fixed, bytecode=bytecode, outputs=outputs)

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        fixed = self.at([x.shape for x in arguments[len(self.weights) :][: len(self.inputs)]])
        return _bytecode.call(fixed.bytecode, arguments, fixed.results)

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        spec_of: Callable[[Any, str], Spec],
        unpack: Callable[[Any], Any] = lambda value: value,
    ) -> list[Any]:
        """The inputs of a call, checked and in order."""
        found: dict[int, tuple[str, Any]] = {}
        sizes: dict[str, int] = {}
        for tree, value, name in (self.args, args, "args"), (self.kwargs, kwargs, "kwargs"):
            for index, where, array in _trees.match(tree, value, name, unpack):
                self.inputs[index].check(spec_of(array, where), where, sizes)
                for key, size in sizes.items():
                    low, high = self.sizes[key]
                    if not low <= size <= (high or size):
                        bounds = f"from {low} to {high}" if high else f"of at least {low}"
                        raise ValueError(
                            f"The program takes {where} as {list(self.inputs[index].shape)}, "
                            f"with {key} {bounds}, but got {size}."
                        )
                first, earlier = found.setdefault(index, (where, array))
                if earlier is not array:
                    raise ValueError(
                        f"{first} and {where} were one tensor when the program was exported, so "
                        "torch.export traced them as one input. Export it with two tensors."
                    )
        return [found[index][1] for index in range(len(self.inputs))]

    def complete(
        self, stored: Sequence[Any], given: Mapping[str, Any], spec_of: Callable[[Any, str], Spec]
    ) -> list[Any]:
        """The weights in order, with those `given` by name in place of the `stored` ones."""
        known = {name for weight in self.weights for name in weight.names}
        if unknown := sorted(given.keys() - known):
            raise ValueError(f"The program has no weights named {unknown}.")
        values = list(stored)
        for index, weight in enumerate(self.weights):
            for name in filter(given.__contains__, weight.names):
                where = f"the weight {name!r}"
                weight.spec.check(spec_of(given[name], where), where)
                values[index] = given[name]
        pairs = zip(self.weights, values, strict=True)
        if missing := [weight.names[0] for weight, value in pairs if value is None]:
            raise ValueError(
                f"The program was saved with save_weights=False, and lacks {len(missing)} of its "
                f"weights, such as {missing[0]!r}. Pass them to load, as weights={{name: value}}."
            )
        return values
