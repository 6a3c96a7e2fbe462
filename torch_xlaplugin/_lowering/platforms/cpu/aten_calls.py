"""An operator with no lowering, as a call of its CPU kernel from inside the program."""

from typing import Any

import torch
from torch._ops import OpOverload

from torch_xlaplugin._lowering.frontend import inference, schemas
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.call import Body, Results, Values, Write
from torch_xlaplugin._lowering.ir.specs import (
    JAX_DTYPES,
    Argument,
    Arguments,
    Layout,
    NotLowerable,
    Number,
    Operand,
    cast,
    leaves,
    map_leaves,
)
from torch_xlaplugin._lowering.platforms.cpu import kernels

# The message of the late check. `_executor/flight.py` adds the kernel's own error to it.
FAILED = "failed in its CPU kernel"


def _check(item: Argument) -> None:
    is_plain = item is None or isinstance(item, int | float | str | torch.device)
    dtype = item.dtype if isinstance(item, Operand | Number) else item
    if not (is_plain or (isinstance(dtype, torch.dtype) and dtype in JAX_DTYPES)):
        raise NotLowerable(f"A call inside a program cannot take {item}")


def body(op: OpOverload, arguments: Arguments) -> Body:
    """Raises as `builder.build` does. A Meta or fake kernel has to give the shapes."""
    if not schemas.is_plain_kernel(op):
        raise NotLowerable(f"{op} cannot be called inside a program")
    for item in leaves(arguments):
        _check(item)
    layouts = inference.infer(op, arguments)
    fresh = list(leaves(layouts))
    if not all(isinstance(x, Layout) and x.dtype in JAX_DTYPES for x in fresh):
        raise NotLowerable(f"The shapes that {op} gives are unknown")
    pairs = enumerate(zip(op._schema.arguments, arguments, strict=True))
    written: dict[int, Any] = {
        ~i: value for i, (argument, value) in pairs if argument.is_write and value
    }
    # Results that alias arguments must come first, so that the others' positions are known.
    is_alias = [bool(value.alias_info) for value in op._schema.returns]
    if is_alias != sorted(is_alias, reverse=True):
        raise NotLowerable(f"{op} mixes its results with its arguments")
    results = dict(enumerate(fresh, sum(is_alias))) | written
    wanted = {position: kernels.Stored(layout.spec) for position, layout in results.items()}

    def run(values: Values) -> Results:
        def value_of(item: Argument) -> Any:
            if isinstance(item, Operand):
                return kernels.Stored(values.operands[item.index])
            if not isinstance(item, Number):
                return item
            number = item.value if item.index is None else values.scalars[item.index]
            return kernels.Stored(cast(number, JAX_DTYPES[item.example.dtype]))

        *arrays, failed = kernels.call_aten(op, map_leaves(value_of, arguments), wanted, 1, True)
        checks.forward(checks.Check(RuntimeError, FAILED), failed)
        return Results(layouts or [], [Write(x.index, x) for x in written.values()], arrays)

    return run
