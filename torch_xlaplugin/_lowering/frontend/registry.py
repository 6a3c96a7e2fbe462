"""The decorators that operator families register with.

A lowering takes the arguments of the ATen schema, with arrays for tensors, and gives the results
of the functional operator. The machinery casts and broadcasts each result to the dtype and shape
that torch gives it, and derives the `out=`, in-place and `_foreach_` variants.

Annotations have meaning. A `Scalar` parameter may be a traced value, so that changing it costs no
compile; a `float` or `int` one is a Python number that the lowering may branch on. These
keyword-only parameters are filled in on request:

    out        shape and dtype of the result, or a list of them if there are several
    given      the arguments as `Operand`s and `Number`s, by parameter name: these have strides
    rng        a fresh `jax.random` key
    seed       the int64 from which that key would be made
    precision  the `Precision` that torch's flags ask of float32 matmuls and convolutions

A lowering raises `NotLowerable` for arguments that it leaves to the decompositions or the CPU.
"""

import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
from jax import Array, lax
from torch._ops import OpOverload, OpOverloadPacket

aten = torch.ops.aten

Scalar = Annotated[Any, "scalar"]
Mask = Annotated[Array, "mask"]  # An operand that takes no part in type promotion.

Operators = OpOverload | OpOverloadPacket
Promotion = Literal["none", "widen", "common"]
F = TypeVar("F", bound=Callable[..., Any])


class Precision(NamedTuple):
    matmul: lax.Precision
    conv: lax.Precision


def _mentions(annotation: Any, marker: Any) -> bool:
    return annotation == marker or any(_mentions(a, marker) for a in typing.get_args(annotation))


@dataclass(frozen=True)
class Lowering:
    op: OpOverload
    function: Callable[..., Any]
    promote: Promotion
    writes: tuple[str, ...]
    probe: bool
    like_cpu: bool

    @cached_property
    def keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The function's parameters, by the schema's names. Positional ones match by position."""
        own = inspect.signature(self.function).parameters
        positional = [p for p in own.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        arguments = self.op._schema.arguments
        matched = dict(
            zip((a.name for a in arguments if not a.kwarg_only), positional, strict=False)
        )
        return matched | {a.name: own[a.name] for a in arguments if a.kwarg_only and a.name in own}

    def annotated(self, marker: Any) -> frozenset[str]:
        return frozenset(n for n, p in self.parameters.items() if _mentions(p.annotation, marker))


class Rewrite(NamedTuple):
    kernel: Callable[..., Any]
    when: Callable[..., bool] | None


LOWERINGS: dict[OpOverload, Lowering] = {}
INFERENCES: dict[OpOverload, Callable[..., Any]] = {}
REWRITES: dict[OpOverload, Rewrite] = {}
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def overloads(*operators: Operators) -> Iterator[OpOverload]:
    """A packet stands for its overloads that reach a backend and have no `out=`."""
    for operator in operators:
        if isinstance(operator, OpOverload):
            yield operator
            continue
        for name in operator.overloads():
            op = getattr(operator, name)
            if (
                torch._C._dispatch_has_kernel(op.name())
                and not has_kernel(op, "CompositeImplicitAutograd")
                and not any(argument.is_out for argument in op._schema.arguments)
            ):
                yield op


def _register(
    table: dict[OpOverload, Any],
    operators: tuple[Operators, ...],
    entry: Callable[[OpOverload, Any], Any],
) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op in overloads(*operators):
            if op in table:
                raise ValueError(f"{op} is registered twice")
            table[op] = entry(op, function)
        return function

    return register


def lowers(
    *operators: Operators,
    promote: Promotion = "none",
    writes: tuple[str, ...] = (),
    probe: bool = True,
    like_cpu: bool = True,
) -> Callable[[F], F]:
    """Registers a lowering.

    With `promote="widen"`, half-precision operands arrive as float32. With `"common"`, operands
    and `Scalar`s arrive in the one dtype that torch computes in.

    If the operator changes arguments, their new values follow its results, with None for one that
    stays as it is. `writes` names those that the schema does not declare.

    New arguments are first shown to the CPU kernel, with made-up data, in case it refuses them.
    `probe=False` is for operators whose data must agree with their shapes. Such a lowering raises
    `NotLowerable` for whatever eager refuses and Meta does not.
    It is also for operators that have no CPU kernel to ask.

    A forward pass may be interpreted and its backward compiled, or the reverse. `like_cpu=False` is
    for a pair whose saved tensors differ from those of the CPU's kernels, so it is always compiled.
    """

    def entry(op: OpOverload, function: Callable[..., Any]) -> Lowering:
        changed = [a.name for a in op._schema.arguments if a.is_write or a.name in writes]
        # One overload of `_fused_adagrad_` declares a change that it does not make.
        changed = [name for name in changed if name != "state_steps"]
        return Lowering(op, function, promote, tuple(changed), probe, like_cpu)

    return _register(LOWERINGS, operators, entry)


def elementwise(*operators: Operators) -> Callable[[F], F]:
    return lowers(*operators, promote="common")


def infers(*operators: Operators) -> Callable[[F], F]:
    """Replaces a Meta kernel that is missing or differs from eager. Works on meta tensors."""
    return _register(INFERENCES, operators, lambda _, function: function)


def rewrites(*operators: Operators, when: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Registers a kernel of torch calls that runs at every call, and so may read from the device.

    `when` sees an `Operand` in place of each xla tensor. Its answer is kept for equal arguments.
    """
    return _register(REWRITES, operators, lambda _, function: Rewrite(function, when))


def decomposes(*operators: Operators) -> Callable[[F], F]:
    """Registers a decomposition of our own: torch calls that are recorded once, when lowering."""
    return _register(DECOMPOSITIONS, operators, lambda _, function: function)
