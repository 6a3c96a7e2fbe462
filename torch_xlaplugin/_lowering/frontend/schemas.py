"""Calls by schema, and how `out=`, in-place and `_foreach_` operators relate to plain ones."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from torch_xlaplugin._lowering.frontend.registry import aten
from torch_xlaplugin._lowering.ir.specs import Arguments

OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format"})


def invoke(function: Callable[..., Any], op: OpOverload, arguments: Arguments) -> Any:
    """Calls `function`, which has the signature of `op`, with arguments in schema order."""
    pairs = list(zip(op._schema.arguments, arguments, strict=True))
    return function(
        *(value for argument, value in pairs if not argument.kwarg_only),
        **{argument.name: value for argument, value in pairs if argument.kwarg_only},
    )


def named(op: OpOverload, arguments: Arguments) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), arguments, strict=True))


def written(op: OpOverload, arguments: Arguments) -> list[Any]:
    """The arguments that `op` writes to."""
    return [value for a, value in zip(op._schema.arguments, arguments, strict=True) if a.is_write]


def has_out(op: OpOverload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def as_returns(op: OpOverload, result: Any) -> list[Any]:
    """What `op` gave, as one item for each return value of its schema."""
    count = len(op._schema.returns)
    return [result] if count == 1 else list(result) if count else []


def fresh_returns(op: OpOverload, result: Any) -> list[Any]:
    pairs = zip(op._schema.returns, as_returns(op, result), strict=True)
    return [value for returned, value in pairs if returned.alias_info is None]


def base_name(op: OpOverload) -> str:
    return op._schema.name.partition("::")[2]


def _dispatched(name: str) -> list[OpOverload]:
    packet = getattr(aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    kept = (
        a for a in op._schema.arguments if not (a.is_out or (a.kwarg_only and a.name in OPTIONS))
    )
    return [(argument.name, str(argument.type)) for argument in kept]


@cache
def functional_of(op: OpOverload) -> OpOverload | None:
    """The operator whose results an in-place or `out=` operator writes to its arguments."""
    targets = [argument for argument in op._schema.arguments if argument.is_write]
    name = base_name(op)
    if not targets:
        return None
    if all(argument.is_out for argument in targets):
        names = [name]
    elif len(targets) == 1 and name.startswith("__i"):
        names = ["__" + name[3:]]
    elif len(targets) == 1 and name.endswith("_"):
        names = [name[:-1], name + "functional"]
    else:
        return None
    for candidate in (found for name in names for found in _dispatched(name)):
        schema = candidate._schema
        same_results = len(schema.returns) == len(targets) and not schema.is_mutable
        if same_results and _inputs(candidate) == _inputs(op):
            return candidate
    return None


def functional_arguments(op: OpOverload, arguments: Arguments) -> list[Any]:
    """The arguments of `functional_of(op)`. The `out=` tensor supplies a missing dtype."""
    functional = functional_of(op)
    assert functional is not None
    given = named(op, arguments)
    outs = [given[argument.name] for argument in op._schema.arguments if argument.is_out]
    if len(outs) == 1 and given.get("dtype") is None and not isinstance(outs[0], list):
        given["dtype"] = outs[0].dtype
    given.setdefault("device", torch.device("xla"))
    return [given.get(a.name, a.default_value) for a in functional._schema.arguments]


_ELEMENT_NAMES = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def is_foreach(op: OpOverload) -> bool:
    return base_name(op).startswith("_foreach_")


@cache
def element_of(op: OpOverload) -> OpOverload | None:
    """The operator that a `_foreach_` operator applies to each element of its lists."""
    name = base_name(op).removeprefix("_foreach_")
    stem = name.removesuffix("_")
    if has_out(op):
        return None
    name = _ELEMENT_NAMES.get(stem, stem) + name[len(stem) :]
    wanted = ["Tensor" in str(argument.type) for argument in op._schema.arguments]
    for candidate in _dispatched(name):
        arguments = candidate._schema.arguments
        if (
            ["Tensor" in str(argument.type) for argument in arguments[: len(wanted)]] == wanted
            and all(argument.has_default_value() for argument in arguments[len(wanted) :])
            and not has_out(candidate)
        ):
            return candidate
    return None


def element_names(op: OpOverload) -> list[str]:
    """For each argument of a `_foreach_` operator, its name in `element_of(op)`."""
    element = element_of(op)
    assert element is not None
    theirs = [argument.name for argument in element._schema.arguments]
    return [a.name if a.name == "dtype" else theirs[i] for i, a in enumerate(op._schema.arguments)]


_TYPES = re.compile(r"(Optional\[|List\[)*(Tensor|int|float|bool|number|str|Device)\]*")


def is_plain_kernel(op: OpOverload) -> bool:
    """Whether the operator's CPU kernel is C++, and only returns or changes tensors."""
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
