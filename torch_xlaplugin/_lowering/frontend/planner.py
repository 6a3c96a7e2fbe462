"""Answers the recorder, once for each operator and once for each new set of arguments."""

import functools
import logging
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.frontend import (
    builder,
    decompositions,
    handwritten,
    inference,
    schemas,
)
from torch_xlaplugin._lowering.frontend.registry import LOWERINGS, REWRITES, Scalar, has_kernel
from torch_xlaplugin._lowering.ir.call import Body, Call
from torch_xlaplugin._lowering.ir.specs import (
    Argument,
    Arguments,
    Layout,
    NotLowerable,
    Number,
    Operand,
    leaves,
    map_leaves,
)

_log = logging.getLogger("torch_xlaplugin.fallback")

# Eager lets these write to an expanded tensor, because every copy gets the same value.
_MAY_OVERLAP = frozenset(
    {"fill_", "zero_", "masked_fill_", "index_fill_", "index_put_", "_index_put_impl_"}
)

_FUSED_STEP = re.compile("_fused_(adamw?|sgd|adagrad)_")

# How many values of a float argument become constants before its operator is decomposed at each
# call instead. A model may well use two, and one node is quicker to record than several.
_MAX_BAKED = 2
_MAX_REMEMBERED = 1 << 14
_baked: dict[tuple[OpOverload, str], set[str]] = {}


# Takes the real arguments, in the schema's order, and does the operator's work by other calls.
Kernel = Callable[[list[Any]], object]
# A call to record, a kernel to run in its place, or None for the CPU fallback. A string is the
# fallback too, with a warning for when it succeeds. If it raises, the arguments were at fault.
Plan = Call | Kernel | str | None
# Gives a call of the operator's CPU kernel from inside a program. An accelerator has none.
KernelCall = Callable[[OpOverload, Arguments], Body] | None


class Policy(NamedTuple):
    """See `Policy` in csrc/aten/plan.h."""

    slots: int
    exact: int
    precision: bool
    pointwise: bool
    foreach: bool
    writes: int
    overwrites: bool
    communicates: bool
    steps_parameters: bool
    dispatch: int


def _is_recorded_anyway(op: OpOverload) -> bool:
    """An ATen operator that reaches only the dispatcher's fallback is a view."""
    return has_kernel(op, "PrivateUse1") if op.namespace == "aten" else schemas.is_plain_kernel(op)


def _dispatch(op: OpOverload) -> int:
    """Returns a value of `Policy::Dispatch`, in csrc/aten/plan.h."""
    if op.namespace == "xlaplugin":
        return 2 if schemas.base_name(op) != "barrier" else 1
    lowering = LOWERINGS.get(builder.lowered_by(op))
    if not (lowering or _is_recorded_anyway(op)):
        return 3
    is_on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
    is_own = torch.Tag.nondeterministic_seeded in op.tags or (lowering and not lowering.like_cpu)
    return int(bool(is_own) or not is_on_cpu)


def policy(op: OpOverload) -> Policy:
    arguments = op._schema.arguments
    lowering = LOWERINGS.get(builder.lowered_by(op))
    by_element = schemas.is_foreach(op) and op not in LOWERINGS and schemas.element_of(op)
    names = schemas.element_names(op) if by_element else [argument.name for argument in arguments]
    slots = exact = 0
    if lowering:
        # A factory's numbers decide its shape, and floats and ints have ranges that eager checks.
        # Fused optimizers are exempt, since their learning rate changes at every step.
        is_factory = not any("Tensor" in str(a.type) and not a.is_out for a in arguments)
        sized = any(argument.name == "size" for argument in arguments) or len(arguments) < 2
        fused = schemas.base_name(op).startswith("_fused_")
        for index, (argument, name) in enumerate(zip(arguments, names, strict=True)):
            slots |= (name in handwritten.slot_names(lowering)) << index
            checked = str(argument.type) in ("float", "int", "Optional[int]") and not fused
            ranged = is_factory and not sized and schemas.base_name(op) != "scalar_tensor"
            exact |= (name in lowering.annotated(Scalar) and (checked or ranged)) << index
    # Batch norm's forward kernels update these, which few of their schemas admit.
    hidden = () if "backward" in op.name() else ("running_mean", "running_var")
    return Policy(
        slots,
        exact,
        precision=builder.uses_precision(op),
        pointwise=torch.Tag.pointwise in op.tags,
        foreach=bool(by_element),
        writes=sum((a.is_write or a.name in hidden) << index for index, a in enumerate(arguments)),
        overwrites=schemas.base_name(op) in ("copy_", "fill_", "zero_"),
        communicates=op.name() == "xlaplugin::collective",
        steps_parameters=bool(_FUSED_STEP.fullmatch(schemas.base_name(op))),
        dispatch=_dispatch(op),
    )


def _write_back(op: OpOverload, functional: OpOverload, kernel: Any, arguments: list[Any]) -> Any:
    result = schemas.invoke(kernel, functional, schemas.functional_arguments(op, arguments))
    targets = schemas.written(op, arguments)
    for target, value in zip(targets, schemas.as_returns(functional, result), strict=True):
        if target.dtype != value.dtype:
            raise RuntimeError(f"{op} expected an output of {value.dtype}, not {target.dtype}")
        target.resize_(value.shape).copy_(value)
    return targets[0] if len(targets) == 1 else targets


def _bound(op: OpOverload, target: OpOverload, kernel: Any) -> Kernel:
    """`kernel` does the work of `target`, which is `op` or its functional variant."""
    if target is op:
        return functools.partial(schemas.invoke, kernel, op)
    return functools.partial(_write_back, op, target, kernel)


def _rewrite(op: OpOverload, arguments: Arguments) -> Kernel | None:
    target = op if op in REWRITES else schemas.functional_of(op)
    if target is None or target not in REWRITES:
        return None
    kernel, when = REWRITES[target]
    given = arguments if target is op else schemas.functional_arguments(op, arguments)
    if when and not schemas.invoke(when, target, given):
        return None
    return _bound(op, target, kernel)


def _keeps_changing(op: OpOverload, arguments: Arguments) -> bool:
    """Whether this call has now come with several values of numbers that a node would bake in."""
    numbers: list[float] = []

    def masked(item: Argument) -> Any:
        value = item.value if isinstance(item, Number) and item.index is None else item
        if type(value) is not float:
            return item
        numbers.append(value)
        return float

    key = op, repr(map_leaves(masked, arguments))
    if not numbers:
        return False
    if len(_baked) >= _MAX_REMEMBERED:
        _baked.clear()
    seen = _baked.setdefault(key, set())
    if len(seen) < _MAX_BAKED:
        seen.add(repr(numbers))
    return repr(numbers) not in seen


def _unbaked(op: OpOverload, arguments: Arguments) -> Kernel | None:
    """Runs a decomposition at each call, since the operators in it take numbers as inputs."""
    target = schemas.functional_of(op) or op
    if target._schema.is_mutable or target in LOWERINGS:
        return None
    if not _keeps_changing(op, arguments) or target not in decompositions.PROVEN:
        return None
    given = arguments if target is op else schemas.functional_arguments(op, arguments)
    try:
        found = inference.infer(target, given)
    except inference.Objection:
        return None
    layouts = [layout for layout in found or () if isinstance(layout, Layout)]
    if not layouts or layouts != found or inference.refusal(op, arguments, layouts):
        return None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = decompositions.PROVEN[target](*args, **kwargs)
        pairs = zip(schemas.as_returns(target, result), layouts, strict=True)
        fitted = [layout.empty("xla").copy_(x.reshape(layout.shape)) for x, layout in pairs]
        return fitted[0] if len(fitted) == 1 else fitted

    return _bound(op, target, kernel)


def _is_off_device(argument: torch.Argument, item: Argument) -> bool:
    """A 0-dim CPU tensor may be read beside xla tensors, but not written."""
    return isinstance(item, torch.Tensor) or (argument.is_write and isinstance(item, Number))


def _check_operands(op: OpOverload, arguments: Arguments) -> None:
    for argument, value in zip(op._schema.arguments, arguments, strict=True):
        for item in leaves(value):
            if _is_off_device(argument, item):
                device = item.device if isinstance(item, torch.Tensor) else "cpu"
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, xla:0 and {device}! ({op._schema.name}, argument {argument.name!r})"
                )
            if not (argument.is_write and isinstance(item, Operand)):
                continue
            expanded = any(n > 1 and not s for n, s in zip(item.shape, item.strides, strict=True))
            if expanded and 0 not in item.shape and schemas.base_name(op) not in _MAY_OVERLAP:
                raise RuntimeError(
                    "unsupported operation: more than one element of the written-to tensor refers "
                    "to a single memory location. Please clone() the tensor before performing the "
                    "operation."
                )


def _mixes_devices(op: OpOverload, arguments: Arguments) -> bool:
    """Each position of a `_foreach_` operator's lists may be on a device of its own."""
    pairs = zip(op._schema.arguments, arguments, strict=True)
    return schemas.is_foreach(op) and any(
        _is_off_device(argument, item) for argument, value in pairs for item in leaves(value)
    )


def _inside_program(op: OpOverload, arguments: Arguments, kernel_call: KernelCall) -> Call | None:
    if not kernel_call:
        return None
    try:
        call = builder.call_of(op, arguments, kernel_call(op, arguments), None)
    except (NotLowerable, inference.Objection):
        return None
    # A library's kernel might not survive made-up data.
    is_refused = op.namespace == "aten" and inference.refusal(op, arguments, call.returns)
    return None if is_refused or _keeps_changing(op, arguments) else call


def _fault(op: OpOverload, error: Exception) -> str:
    return (
        f"{op} runs on the CPU, because its lowering has failed. The result is right, but it costs "
        f"a read. This is a fault of torch_xlaplugin: {type(error).__name__}: {error}"
    )


def plan_after_run(op: OpOverload, arguments: Arguments, kernel_call: KernelCall) -> Plan:
    """Plans a call that the CPU's kernel has already run. With no plan, it keeps running there."""
    try:
        answer = plan(op, arguments, kernel_call, probes=False)
    except Exception as error:
        answer = _fault(op, error)
    if isinstance(answer, str):
        warnings.warn(answer, stacklevel=2)
    return answer


def plan(
    op: OpOverload, arguments: Arguments, kernel_call: KernelCall, probes: bool = True
) -> Plan:
    if kernel := _rewrite(op, arguments):
        return kernel
    if _mixes_devices(op, arguments):
        one_by_one = functools.partial(op._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
        return functools.partial(schemas.invoke, one_by_one, op)
    _check_operands(op, arguments)
    if _C.is_tracing():
        # Raising leaves nothing in the memo: outside of tracing the answer may differ.
        return builder.build(op, arguments)

    if kernel := _unbaked(op, arguments):
        return kernel

    lowering = LOWERINGS.get(builder.lowered_by(op))
    probes = probes and (lowering is None or lowering.probe)
    probe = inference.refusal if probes else lambda *_: None
    call = None
    try:
        call = builder.build(op, arguments)
    except NotLowerable:
        _log.debug("%s runs on the CPU", op, exc_info=True)
        return None if lowering else _inside_program(op, arguments, kernel_call)
    except inference.Objection:
        _log.debug("%s has doubtful arguments", op, exc_info=True)
        refusal = probe(op, arguments)
    except Exception as error:
        if lowering and op.namespace not in ("aten", "xlaplugin"):
            raise  # The lowering is the user's, who needs to see its error.
        _log.debug("The lowering of %s failed", op, exc_info=True)
        refusal = probe(op, arguments) if inference.is_plain(op) else None
        if not refusal:
            return _fault(op, error)
    else:
        refusal = probe(op, arguments, call.returns)
        if refusal and not inference.is_plain(op):
            # Our made-up data may be what it refused. The real data will tell.
            _log.debug("%s runs on the CPU, whose kernel objects: %s", op, refusal)
            return None
    if refusal:
        raise refusal
    return call
