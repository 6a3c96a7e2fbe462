"""Records a call of an exported program as one node of the step."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array

from torch_xlaplugin._export import trees
from torch_xlaplugin._export.arguments import spec_of
from torch_xlaplugin._lowering.higher_order.jax_kernels import Kernel
from torch_xlaplugin._lowering.higher_order.subgraphs import draw_seed
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.arrays import to_device, to_host
from torch_xlaplugin_loader._model import ERRORS
from torch_xlaplugin_loader._program import Program

_MAX_SHAPES = 256
_ERRORS = ERRORS | {"LinAlgError": torch.linalg.LinAlgError}


def _kernel(program: Program, shapes: tuple[tuple[int, ...], ...]) -> Kernel:
    program = program.at(shapes)
    count = len(program.outputs) + len(program.updates)

    def emit(arrays: list[Array]) -> list[Array]:
        results = program.call(arrays)
        for index, check in enumerate(program.checks):
            message = f"ran an exported program in which {check.message}"
            error = _ERRORS.get(check.error, RuntimeError)
            checks.forward(checks.Check(error, message), results[-1][index])
        return results[:count]

    return Kernel(program.bytecode + repr(program.checks).encode(), emit, program.results[:count])


class Runner:
    """Holds a program's weights: on the host until the first call, and then on the device."""

    def __init__(self, program: Program, weights: Sequence[np.ndarray]) -> None:
        self.program = program
        self._weights: list[Any] = list(weights)
        self._kernels = functools.lru_cache(_MAX_SHAPES)(functools.partial(_kernel, program))

    def weight(self, index: int) -> np.ndarray:
        value = self._weights[index]
        return to_host(value) if isinstance(value, torch.Tensor) else value

    @torch.no_grad()
    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """Returns the flat outputs, and writes back the weights and inputs that were changed."""
        program, weights = self.program, self._weights
        inputs = program.bind(args, kwargs, spec_of, trees.unpack)
        weights[:] = (x if torch.is_tensor(x) else to_device(x) for x in weights)
        seed = [draw_seed()] if program.random else []
        kernel = self._kernels(tuple(tuple(x.shape) for x in inputs))
        results = kernel([*weights, *(x.to("xla") for x in inputs), *seed])
        for index, value in zip(program.updates, results[len(program.outputs) :], strict=True):
            if index < len(weights):
                weights[index] = value
            else:
                inputs[index - len(weights)].copy_(value)
        return results[: len(program.outputs)]
