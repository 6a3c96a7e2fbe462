"""StableHLO's portable bytecode: writing it, reading it, and calling it from JAX."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import (
    deserialize_portable_artifact,
    refine_polymorphic_shapes,
    serialize_portable_artifact,
)
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from torch_xlaplugin_loader import _arithmetic

# Part of the file format. Every supported JAX reads it, so files load on older JAX too.
STABLEHLO_VERSION = "1.13.0"

# How JAX writes a `reduce_window` with dynamic shapes. `refined` turns it into the real operation.
_DYNAMIC_WINDOW = "stablehlo.dynamic_reduce_window"


def from_text(text: str) -> bytes:
    return serialize_portable_artifact(text, STABLEHLO_VERSION)


def _parse(bytecode: bytes, context: Any) -> Any:
    with context:
        return deserialize_portable_artifact(bytecode)


def to_text(bytecode: bytes) -> str:
    return str(_parse(bytecode, mlir.make_ir_context()))


def _operations(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from _operations(inner.operation)


def foreign_calls(bytecode: bytes) -> list[str]:
    """The program's custom calls, and its operations from dialects other than StableHLO."""
    found = set()
    module = _parse(bytecode, mlir.make_ir_context())
    for operation in _operations(module.operation):
        if operation.name == "stablehlo.custom_call":
            found.add(operation.attributes["call_target_name"].value)
        elif not operation.name.startswith(("stablehlo.", "func.")):
            found.add(operation.name)
    return sorted(found - {_DYNAMIC_WINDOW})


def _main_type(module: Any) -> Any:
    main: Any = mlir.ir.SymbolTable(module.operation)["main"]
    return main.type


def _type_of(spec: Any) -> Any:
    unknown = mlir.ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else unknown for size in spec.shape]
    return mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(spec.dtype))


def has_signature(bytecode: bytes, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    module = _parse(bytecode, mlir.make_ir_context())
    with module.context, mlir.ir.Location.unknown():
        wanted = [list(map(_type_of, specs)) for specs in (arguments, results)]
        return _main_type(module) == mlir.ir.FunctionType.get(*wanted)


def without_assertions(text: str) -> str:
    """Removes the custom calls with which JAX checks dynamic sizes. `Program.bind` checks them."""
    module = mlir.ir.Module.parse(text, mlir.make_ir_context())
    for operation in list(_operations(module.operation)):
        is_call = operation.name == "stablehlo.custom_call"
        if is_call and operation.attributes["call_target_name"].value == "shape_assertion":
            operation.erase()
    return str(module)


def refined(bytecode: bytes, arguments: Sequence[Any]) -> tuple[bytes, list[tuple[int, ...]]]:
    """Specialises a dynamic program to static `arguments`. Also returns its results' shapes."""
    with mlir.make_ir_context() as context, mlir.ir.Location.unknown():
        inner, module = _parse(bytecode, context), mlir.ir.Module.create()
        signature = _main_type(inner)
        with mlir.ir.InsertionPoint(module.body):
            main: Any = func.FuncOp("main", (list(map(_type_of, arguments)), signature.results))
        name = mlir.ir.FlatSymbolRefAttr.get(mlir.merge_mlir_modules(module, "open", inner))
        with mlir.ir.InsertionPoint(main.add_entry_block()):
            operands = list(map(stablehlo.convert, signature.inputs, main.arguments))
            func.ReturnOp(func.CallOp(signature.results, name, operands).results)
        found = refine_polymorphic_shapes(mlir.module_to_bytecode(module), False, True)
        module = mlir.ir.Module.parse(found)
        return from_text(str(module)), [tuple(x.shape) for x in _main_type(module).results]


# `jax.export` could make this call, but promises to read its own files for only six months.
_call = Primitive("call_stablehlo")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, bytecode, results: results)


_GUARDED = {
    "stablehlo.divide": lax.div_p,
    "stablehlo.sqrt": lax.sqrt_p,
    "stablehlo.rsqrt": lax.rsqrt_p,
    "stablehlo.exponential": lax.exp_p,
    "stablehlo.log": lax.log_p,
}
_FLOATS = {"f16": np.float16, "bf16": jax.dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def _rules(outer: Any) -> dict[Any, Any]:
    """The xla device's lowering rules if it is the caller, or else those for exact rounding."""
    if given := outer.lowering_parameters.override_lowering_rules:
        return dict(given)
    exact: dict[Any, Any] = {lax.div_p: _arithmetic.quotient}
    if "cuda" in outer.platforms:
        exact = {lax.div_p: _arithmetic.quotient_on_cuda, lax.sqrt_p: _arithmetic.root_on_cuda}
    return {primitive: mlir.lower_fun(function, False) for primitive, function in exact.items()}


def _guard(context: Any, operations: Sequence[Any]) -> None:
    """Rewrites `operations` by `_rules`. Files hold them plain, since guards vary by platform."""
    rules = _rules(context.module_context)
    for operation in operations:
        rule, kind = rules.get(_GUARDED[operation.name]), operation.result.type
        if not rule or str(kind.element_type) not in _FLOATS:
            continue
        aval = jax.core.ShapedArray(tuple(kind.shape), _FLOATS[str(kind.element_type)])
        inner = context.replace(avals_in=[aval] * len(operation.operands), avals_out=[aval])
        with mlir.ir.InsertionPoint(operation):
            operation.result.replace_all_uses_with(rule(inner, *operation.operands)[0])
        operation.erase()


def _lower_call(context: Any, *operands: Any, bytecode: bytes, results: Any) -> Any:
    outer = context.module_context
    module = _parse(bytecode, outer.context)
    types = _main_type(module).results
    guarded = [each for each in _operations(module.operation) if each.name in _GUARDED]
    name = mlir.merge_mlir_modules(outer.module, "exported", module, dst_symtab=outer.symbol_table)
    _guard(context, guarded)
    return func.CallOp(types, mlir.ir.FlatSymbolRefAttr.get(name), list(operands)).results


mlir.register_lowering(_call, _lower_call)


def call(bytecode: bytes, arguments: Sequence[Array], results: Sequence[Any]) -> list[Array]:
    """Calls the program's `main` from a function that JAX is tracing, with 64-bit types on."""
    shaped = tuple(jax.core.ShapedArray(spec.shape, spec.dtype) for spec in results)
    return _call.bind(*arguments, bytecode=bytecode, results=shaped)
