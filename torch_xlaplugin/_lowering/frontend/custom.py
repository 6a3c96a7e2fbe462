"""Lowerings that users give to their own operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload, OpOverloadPacket

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend.registry import LOWERINGS, F, has_kernel, infers, lowers


def _overload(operator: Any) -> OpOverload:
    operator = getattr(operator, "_opoverload", operator)  # Unwraps a `torch.library.custom_op`.
    if isinstance(operator, OpOverloadPacket) and len(names := operator.overloads()) == 1:
        operator = getattr(operator, names[0])
    if not isinstance(operator, OpOverload):
        raise TypeError(
            f"Expected a custom_op, or one overload from torch.ops, but got {operator!r}."
        )
    if operator.namespace in ("aten", "prims", "xlaplugin"):
        raise ValueError(
            f"{operator} is built in. Only the operators of libraries take a lowering."
        )
    if has_kernel(operator, "CompositeImplicitAutograd"):
        raise ValueError(f"{operator} is made of other operators, whose gradients it would lose.")
    return operator


def _by_fake_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except Exception as error:
        # There may be no fake kernel. The lowering then gives the shapes, or says what is wrong.
        raise NotImplementedError from error


def register_lowering(operator: Any) -> Callable[[F], F]:
    """Decorates a JAX function that does the work of `operator` inside compiled steps.

    It takes the operator's arguments, with arrays for tensors, and gives its results, followed by
    the new values of any arguments that the operator changes.
    """
    op = _overload(operator)
    if op in LOWERINGS:
        raise ValueError(f"{op} already has a lowering.")

    def register(function: F) -> F:
        names = [argument.name for argument in op._schema.arguments if not argument.kwarg_only]
        options = [argument.name for argument in op._schema.arguments if argument.kwarg_only]

        def lowering(**given: Any) -> Any:
            return function(
                *(given[name] for name in names), **{name: given[name] for name in options}
            )

        # Hide the user's annotations and keyword-only parameters, which `lowers` would interpret.
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for name in names + options
        ]
        vars(lowering)["__signature__"] = inspect.Signature(parameters)
        lowers(op, probe=False, like_cpu=False)(lowering)
        infers(op)(functools.partial(_by_fake_kernel, op))
        _C.record(op.name())
        return function

    return register
