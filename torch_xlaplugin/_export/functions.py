"""A function of xla tensors, as a function of JAX arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax import Array

from torch_xlaplugin._lowering.frontend.tracing import trace
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.specs import Layout, Operand


class Function:
    """Records `function` once, on placeholders that are laid out like `examples`."""

    def __init__(
        self, function: Callable[[list[Any]], list[Any]], examples: Sequence[torch.Tensor]
    ) -> None:
        operands = [
            Operand(layout.shape, layout.strides, layout.dtype, index)
            for index, layout in enumerate(map(Layout.of, examples))
        ]
        self._call = Call("forward", operands, trace(function, operands, name_checks=True))
        self.results, self.checks = self._call.results, self._call.checks
        self.random = self._call.random

    def emit(self, arrays: Sequence[Array], seed: Any) -> tuple[list[Array], list[Array]]:
        """The results, and a flag for each check. Only a `random` function uses `seed`."""
        return self._call.emit([arrays[index] for index in self._call.reads], [seed] * self.random)
