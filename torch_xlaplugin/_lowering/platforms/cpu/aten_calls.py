"""An operator with no lowering, as a call of its CPU kernel from inside the program."""

import re
from typing import Any

import torch
from torch._ops import OpOverload

from torch_xlaplugin._lowering import checks, inference
from torch_xlaplugin._lowering.call import Body, Results, Values, Write
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.specs import (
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

# Set when the runtime starts, if programs run on the CPU.
is_available = False

# The kernel's own words are added when it is reported.
FAILED = "failed in its CPU kernel"

_TYPES = re.compile(r"(Optional\[|List\[)*(Tensor|int|float|bool|number|str|Device)\]*")


def suits(op: OpOverload) -> bool:
    """Whether its kernel is C++, and does nothing but give or change tensors."""
    schema = op._schema
    name = op.name().replace("::", "/")
    return (
        torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
        and not any(key.startswith(f"{name}/CPU") for key in torch.library._impls)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and (bool(schema.returns) or schema.is_mutable)
        and all(_TYPES.fullmatch(str(argument.type)) for argument in schema.arguments)
        and all("List" not in str(a.type) and not a.is_out for a in schema.arguments if a.is_write)
        and all(str(value.type) in ("Tensor", "List[Tensor]") for value in schema.returns)
        and all(value.is_write or not value.alias_info for value in schema.returns)
    )


def _check(item: Argument) -> None:
    is_plain = item is None or isinstance(item, int | float | str | torch.device)
    dtype = item.dtype if isinstance(item, Operand | Number) else item
    if not (is_plain or (isinstance(dtype, torch.dtype) and dtype in JAX_DTYPES)):
        raise NotLowerable(f"A call inside a program cannot take {item}")


def body(op: OpOverload, arguments: Arguments) -> Body:
    """Raises as `builder.build` does. A Meta or fake kernel has to give the shapes."""
    if not (is_available and suits(op)):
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
    # The results that are arguments come first, or there would be no telling the others' places.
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
