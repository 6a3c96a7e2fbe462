"""A function of JAX arrays that is recorded as one node."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax import Array

from torch_xlaplugin._base.extension import _C  # noqa: F401 (defines the operator)
from torch_xlaplugin._lowering.frontend.registry import infers, lowers
from torch_xlaplugin._lowering.ir.call import keep_alive
from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES

_OPERATOR = torch.ops.xlaplugin.call_jax.default

# A kernel lives as long as a plan, a pending node or a program holds a call of it.
_kernels: weakref.WeakValueDictionary[int, "Kernel"] = weakref.WeakValueDictionary()
_exported: set["Kernel"] = set()  # An exported graph holds only the id.


class Kernel:
    """`function` takes a list of arrays, and gives arrays with the shapes and dtypes of `results`.

    Kernels of equal `identity` are interchangeable, and share their programs. So `identity` must
    describe all that `function` does. The id is its hash, and so is valid in the disk cache too.
    """

    def __init__(
        self,
        identity: bytes,
        function: Callable[[list[Array]], Sequence[Array]],
        results: Sequence[Any],
    ) -> None:
        self.function = function
        self.results = results
        self._id = int.from_bytes(hashlib.sha256(identity).digest()[:8], signed=True)
        # Holding the registered kernel keeps the id valid for as long as this one lives.
        self._registered = _kernels.setdefault(self._id, self)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch.compiler.is_compiling():
            _exported.add(self)
        # The dispatcher finds the device by a tensor, and a function need not take one.
        return _OPERATOR(self._id, [torch.empty((), dtype=torch.bool, device="xla"), *tensors])


def _find(ident: int) -> Kernel:
    if ident not in _kernels:
        raise RuntimeError(
            "This program holds a call_jax that another process traced. Only StableHLO carries a "
            "JAX function from one process to another: see torch_xlaplugin.stablehlo."
        )
    return _kernels[ident]


@lowers(_OPERATOR, probe=False)
def _call(ident: int, arrays: list[Array]) -> list[Array]:
    keep_alive(kernel := _find(ident))
    return list(kernel.function(arrays[1:]))


@infers(_OPERATOR)
def _results(ident: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    specs = _find(ident).results
    return [tensors[0].new_empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype]) for spec in specs]


torch.library.register_fake(_OPERATOR, _results)
