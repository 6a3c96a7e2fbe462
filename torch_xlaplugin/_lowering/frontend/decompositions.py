"""The long tail: operators that PyTorch itself can express with others."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from torch_xlaplugin._lowering.frontend import schemas
from torch_xlaplugin._lowering.frontend.registry import DECOMPOSITIONS, has_kernel
from torch_xlaplugin._lowering.frontend.tracing import trace
from torch_xlaplugin._lowering.ir.call import Body
from torch_xlaplugin._lowering.ir.specs import Arguments, NotLowerable, Operand, Returned, leaves

# Composite by registration, but their kernels go through the data pointer.
_CPU_CODE = frozenset(
    {
        "_grid_sampler_2d_cpu_fallback",
        "_grid_sampler_2d_cpu_fallback_backward",
        "_nnpack_spatial_convolution",
        "mkldnn_convolution",
    }
)

# For each operator, the decomposition that last served it.
PROVEN: dict[OpOverload, Callable[..., Any]] = {}


def _candidates(op: OpOverload) -> Iterator[Callable[..., Any]]:
    if op in DECOMPOSITIONS:
        yield DECOMPOSITIONS[op]
        return
    if op in decomposition_table:
        yield decomposition_table[op]
    if schemas.base_name(op) not in _CPU_CODE:
        for key in ("CompositeExplicitAutograd", "CompositeImplicitAutograd"):
            if has_kernel(op, key):
                yield functools.partial(op._op_dk, getattr(torch.DispatchKey, key))


def exists(op: OpOverload) -> bool:
    return any(_candidates(op))


def body(op: OpOverload, arguments: Arguments, layouts: list[Returned] | None) -> Body:
    """Traces the first decomposition whose operators all have lowerings."""
    written = [item for item in leaves(schemas.written(op, arguments)) if isinstance(item, Operand)]

    def apply(decomposition: Callable[..., Any], values: list[Any]) -> list[Any]:
        result = schemas.invoke(decomposition, op, values)
        if result is NotImplemented:
            raise NotLowerable
        return schemas.fresh_returns(op, result)

    failure = None
    for decomposition in _candidates(op):
        try:
            found = trace(functools.partial(apply, decomposition), arguments, written, layouts)
        except Exception as error:
            failure = error
        else:
            PROVEN[op] = decomposition
            return found
    raise NotLowerable(f"{op} has no lowering and no usable decomposition") from failure
