"""A saved program as a function of NumPy arrays."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from torch_xlaplugin_loader import _archive, _trees
from torch_xlaplugin_loader._program import Program, Spec

ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (IndexError, OverflowError, ZeroDivisionError, np.linalg.LinAlgError)
}

_OPTIONS = {
    # Left on, XLA would skip the roundings to half precision that torch makes.
    "xla_allow_excess_precision": False,
    # YNNPACK's reductions drop NaN.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def _spec_of(value: Any, where: str) -> Spec:
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        raise TypeError(
            f"The program takes a NumPy or JAX array as {where}, but got {type(value).__name__}."
        )
    return Spec(value.shape, value.dtype)


class Model:
    """A loaded program. Call it like the exported module, with NumPy or JAX arrays for tensors."""

    def __init__(self, program: Program, weights: list[Any], seed: int | None) -> None:
        self._program = program
        with jax.enable_x64(True):
            self._weights = jax.device_put(weights)
        self._seeds = np.random.default_rng(seed)
        self._run = jax.jit(program.call, compiler_options=_OPTIONS)
        # Calls that change a buffer are serialised, so that no thread's change is lost.
        self._lock = threading.Lock() if program.updates else nullcontext()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program, first_input = self._program, len(self._weights)
        inputs = program.bind(args, kwargs, _spec_of)
        for changed in (inputs[i - first_input] for i in program.updates if i >= first_input):
            if not (isinstance(changed, np.ndarray) and changed.flags.writeable):
                raise TypeError(
                    f"The program changes its input of shape {list(changed.shape)} in place, so "
                    "that has to be a writable NumPy array."
                )
        seed = [self._seeds.integers(2**63, dtype=np.int64)] if program.random else []

        with self._lock, jax.enable_x64(True):
            # Wait, since the run reads the caller's NumPy memory, which may change after the call.
            results = jax.block_until_ready(self._run([*self._weights, *inputs, *seed]))
            flags = results[-1].tolist() if program.checks else []
            for check, failed in zip(program.checks, flags, strict=True):
                if failed:
                    raise ERRORS.get(check.error, RuntimeError)(check.message)
            for index, value in zip(program.updates, results[len(program.outputs) :], strict=False):
                if index < first_input:
                    self._weights[index] = value
                else:
                    inputs[index - first_input][...] = value
        return _trees.build(program.result, list(map(np.array, results[: len(program.outputs)])))


def load(
    path: _archive.PathLike, weights: Mapping[str, Any] | None = None, seed: int | None = None
) -> Model:
    """Loads the program in the folder `path` onto JAX's default device.

    `weights` replaces saved weights, by their names in the module's `state_dict`. `seed` makes the
    program's random numbers repeatable.
    """
    program, stored = _archive.read(path)
    # JAX may use a NumPy array's memory in place, and the caller is free to change it.
    given = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in (weights or {}).items()}
    return Model(program, program.complete(stored, given, _spec_of), seed)
