"""Applies a registered lowering: binds its parameters, promotes, and collects its results."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import lax
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from torch_xlaplugin._lowering.frontend import schemas
from torch_xlaplugin._lowering.frontend.registry import Lowering, Mask, Precision, Scalar
from torch_xlaplugin._lowering.ir import forms
from torch_xlaplugin._lowering.ir.call import Results, Values, Write
from torch_xlaplugin._lowering.ir.specs import (
    JAX_DTYPES,
    TORCH_DTYPES,
    Argument,
    Arguments,
    Layout,
    Number,
    Operand,
    Returned,
    cast,
    leaves,
    map_leaves,
    widened,
)

_UNUSED = schemas.OPTIONS | {"generator"}
_OURS_TO_RESIZE = "xlaplugin::barrier", "xlaplugin::constrain"


def current_precision() -> Precision:
    """Follows torch's CUDA flags on every platform. XLA:CPU always computes in full float32."""
    flag = torch._C._get_fp32_precision_getter
    # "medium" allows bfloat16 passes, which a TPU has. A GPU's fastest is TF32 either way.
    is_medium = flag("mkldnn", "matmul") == "bf16"
    reduced = lax.Precision.DEFAULT if is_medium else lax.Precision.HIGH

    def of(kind: str) -> lax.Precision:
        return reduced if flag("cuda", kind) == "tf32" else lax.Precision.HIGHEST

    return Precision(of("matmul"), of("conv"))


def slot_names(lowering: Lowering) -> frozenset[str]:
    """The arguments whose numbers may change without a compile."""
    tensors = {a.name for a in lowering.op._schema.arguments if "Tensor" in str(a.type)}
    return lowering.annotated(Scalar) | tensors


def _common_dtype(promoted: list[Any], result: torch.dtype) -> torch.dtype:
    def example(item: Argument) -> Any:
        if isinstance(item, Operand):
            return torch.empty((1,) if item.shape else (), dtype=item.dtype, device="meta")
        if isinstance(item, Number):
            return item.value if item.dtype is None else item.example
        return item

    examples = [example(item) for item in leaves(promoted) if item is not None]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    common = elementwise_dtypes(*examples, type_promotion_kind=kind)[0]
    drops_a_kind = result == torch.bool or (common.is_complex and not result.is_complex)
    return common if drops_a_kind else result


def _value(item: Argument, values: Values) -> Any:
    if isinstance(item, Operand):
        return values.operands[item.index]
    if isinstance(item, torch.dtype):
        return JAX_DTYPES[item]
    number: Any = item.value if isinstance(item, Number) else item
    if isinstance(number, int) and number >= 2**63:
        return jnp.asarray(number, jnp.uint64)
    if not isinstance(item, Number):
        return item
    number = number if item.index is None else values.scalars[item.index]
    if item.dtype is not None:
        return cast(number, JAX_DTYPES[item.dtype])
    # Weakly typed, so that it promotes as the Python number that it stands for.
    return lax.full_like(type(item.value)(0), number)


def _bind(lowering: Lowering, given: dict[str, Any], first: Any, values: Values) -> dict[str, Any]:
    bound = {name: map_leaves(lambda item: _value(item, values), given[name]) for name in given}
    promoted = slot_names(lowering) - lowering.annotated(Mask)
    # In the schema's order: the disk cache needs every process to emit the same code.
    names = [name for name in given if name in promoted]
    if lowering.promote == "widen":

        def convert(item: Any) -> Any:
            narrow = hasattr(item, "dtype") and widened(item.dtype) != item.dtype
            return cast(item, widened(item.dtype)) if narrow else item

    elif lowering.promote == "common":
        common = JAX_DTYPES[_common_dtype([given[name] for name in names], first.dtype)]
        # A comparison rounds a number to the tensor's dtype. Arithmetic keeps its precision.
        dtype = common if first.dtype == torch.bool else widened(common)

        def convert(item: Any) -> Any:
            if item is None:
                return None
            return cast(cast(item, common) if jnp.ndim(item) else item, dtype)

    else:
        return bound
    return bound | {name: map_leaves(convert, bound[name]) for name in names}


def _layout_of(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    return Layout.contiguous(value.shape, TORCH_DTYPES[value.dtype])


def _collect(lowering: Lowering, given: dict[str, Any], layouts: Any, result: Any) -> Results:
    count = sum(returned.alias_info is None for returned in lowering.op._schema.returns)
    total = count + len(lowering.writes)
    items = [result] if total == 1 else list(result or ())
    if len(items) != total:
        raise TypeError(f"The lowering of {lowering.op} gave {len(items)} values, not {total}")
    fresh, written = items[:count], items[count:]
    layouts = map_leaves(_layout_of, fresh) if layouts is None else layouts

    returns, writes = [], []
    arrays: list[Any] = []
    for layout, value in zip(layouts, fresh, strict=True):
        returns.append(None if value is None else layout)
        if value is not None and isinstance(layout, Layout | list):
            arrays += leaves(value)
    for name, value in zip(lowering.writes, written, strict=True):
        if value is not None:
            writes += [Write(operand.index, operand) for operand in leaves(given[name])]
            arrays += leaves(value)
    return Results(returns, writes, arrays)


def _run(
    lowering: Lowering, given: dict[str, Any], layouts: Any, precision: Precision, values: Values
) -> Results:
    if unbound := given.keys() - lowering.parameters.keys() - _UNUSED:
        raise TypeError(f"The lowering of {lowering.op} does not take {sorted(unbound)}")
    fresh = [item for item in leaves(layouts) if isinstance(item, Layout)]
    if layouts and not lowering.writes and not any(math.prod(item.shape) for item in fresh):
        return Results(layouts, [], [0] * len(fresh))

    taken = {name: given[name] for name in lowering.parameters}
    bound = _bind(lowering, taken, fresh[0] if fresh else None, values)
    keywords = {lowering.parameters[name].name: value for name, value in bound.items()}
    if "out" in lowering.keywords:
        specs = map_leaves(lambda item: item.spec if isinstance(item, Layout) else item, layouts)
        keywords["out"] = specs[0] if layouts and len(layouts) == 1 else specs
    if "given" in lowering.keywords:
        keywords["given"] = {lowering.parameters[name].name: item for name, item in taken.items()}
    if "rng" in lowering.keywords:
        keywords["rng"] = values.rng()
    if "seed" in lowering.keywords:
        keywords["seed"] = values.seed
    if "precision" in lowering.keywords:
        keywords["precision"] = precision
    return _collect(lowering, given, layouts, lowering.function(**keywords))


@functools.cache
def _sized(lowering: Lowering) -> list[bool]:
    """For each argument, whether the schema says that its integers may be sizes."""
    types: list[Any] = [argument.real_type for argument in lowering.op._schema.arguments]
    return ["SymInt" in each.str() for each in types]


class Handwritten(NamedTuple):
    """The body of a call that has a lowering."""

    lowering: Lowering
    arguments: Arguments
    layouts: list[Returned] | None
    precision: Precision

    def __call__(self, values: Values) -> Results:
        given = schemas.named(self.lowering.op, self.arguments)
        return _run(self.lowering, given, self.layouts, self.precision, values)

    def __repr__(self) -> str:
        precision = "precision" in self.lowering.keywords and self.precision
        return repr((self.lowering.op, self.arguments, self.layouts, precision))

    def resized(self, resizer: forms.Resizer) -> "Handwritten":
        # A user's code may do anything with a size that it has compared.
        if self.lowering.op.namespace != "aten" and self.lowering.op.name() not in _OURS_TO_RESIZE:
            raise forms.FixedError(f"{self.lowering.op} takes only fixed shapes.")
        pairs = zip(self.arguments, _sized(self.lowering), strict=True)
        arguments = [forms.resized(resizer, item, is_sized) for item, is_sized in pairs]
        return self._replace(
            arguments=arguments, layouts=forms.resized(resizer, self.layouts, True)
        )


def body(lowering: Lowering, arguments: Arguments, layouts: list[Returned] | None) -> Handwritten:
    return Handwritten(lowering, arguments, layouts, current_precision())
