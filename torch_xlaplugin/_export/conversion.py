"""Turns an `ExportedProgram` into a `Program` and its weights."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from torch_xlaplugin._export import interpreter, trees
from torch_xlaplugin._export.arguments import Arguments, share_memory, spec_of
from torch_xlaplugin._export.functions import Function
from torch_xlaplugin._lowering.arrays import to_host
from torch_xlaplugin._lowering.native import portable
from torch_xlaplugin_loader import _bytecode
from torch_xlaplugin_loader._program import SEED, Check, Program, Spec
from torch_xlaplugin_loader._trees import Tree

# JAX has no rules for a platform of this name. So it uses its generic ones, and not LAPACK's.
_NO_PLATFORM = "stablehlo"


def _refuse_dynamic_shapes(exported: ExportedProgram) -> None:
    for node in exported.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes):
            raise NotImplementedError(
                f"The input {node.name!r} has a dynamic shape, and the StableHLO needs fixed ones. "
                "Export without dynamic_shapes, or fix them by example with "
                "StableHLOExportOptions(override_tracing_arguments=...)."
            )


def _refuse_storage_access(exported: ExportedProgram) -> None:
    """An argument of the program is a tensor's elements, without the storage around them."""
    if any("as_strided" in str(node.target) for node in exported.graph.nodes):
        for node in exported.graph.find_nodes(op="placeholder"):
            x = node.meta.get("val")
            if torch.is_tensor(x) and (
                x.storage_offset() or not is_non_overlapping_and_dense_or_false(x)
            ):
                raise NotImplementedError(
                    f"The program uses as_strided, and {node.name!r} is only part of a storage. "
                    "Export it with a clone of that tensor."
                )


def _leaves(values: Sequence[Any]) -> Iterator[Tree]:
    indices = itertools.count()
    for value in values:
        is_array = isinstance(value, torch.Tensor)
        yield {"kind": "array", "index": next(indices)} if is_array else trees.constant(value)


def _lower(function: Function, arguments: Sequence[Spec]) -> bytes:
    def forward(*arrays: jax.Array) -> list[jax.Array]:
        results, flags = function.emit(arrays, arrays[-1] if function.random else None)
        return [*results, jnp.stack(flags)] if flags else results

    specs = [jax.ShapeDtypeStruct(*spec) for spec in [*arguments, *[SEED] * function.random]]
    try:
        with jax.enable_x64(True), portable():
            traced = jax.jit(forward, keep_unused=True).trace(*specs)
            # The text has no locations, which would carry this machine's paths into the file.
            bytecode = _bytecode.from_text(
                traced.lower(lowering_platforms=(_NO_PLATFORM,)).as_text()
            )
        foreign = _bytecode.foreign_calls(bytecode)
    except NotImplementedError as error:
        if not (foreign := re.findall(r"primitive '(\w+)' not found", str(error))):
            raise
    if foreign:
        raise NotImplementedError(
            f"The program cannot be exported, because StableHLO has no operation for "
            f"{' or '.join(foreign)}. QR, SVD, eigenvalues and compiled Pallas kernels exist only "
            "as calls into one platform's libraries."
        )
    return bytecode


def _functional(exported: ExportedProgram) -> ExportedProgram:
    """With outputs for its mutations, and explicit casts for its autocast regions."""
    try:
        with warnings.catch_warnings():
            # torch warns of its own use of the class.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return exported.run_decompositions({})
    except AssertionError as error:
        values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        if not share_memory(values):
            raise
        raise NotImplementedError(
            "torch cannot turn the program's in-place changes into results. It never can if a "
            "changed buffer or input shares memory with another: clone one of them."
        ) from error


class Converted(NamedTuple):
    program: Program
    weights: list[np.ndarray]
    out_spec: Any


def convert(exported: ExportedProgram) -> Converted:
    _refuse_dynamic_shapes(exported)
    examples = tree_leaves(exported.example_inputs or ())
    exported = _functional(exported)
    _refuse_storage_access(exported)
    arguments = Arguments(exported, examples)
    count = len(arguments.weights)
    inputs = [spec_of(x, f"input {index}") for index, x in enumerate(arguments.tensors[count:])]
    specs = exported.graph_signature.output_specs
    returned = [spec.kind is OutputKind.USER_OUTPUT for spec in specs]
    updates = [
        arguments.updated(spec.kind, str(spec.target))
        for spec in specs
        if spec.kind is not OutputKind.USER_OUTPUT
    ]
    user_outputs: list[Any] = []

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results = interpreter.run(exported.graph_module, arguments.for_graph(tensors))
        user_outputs.extend(itertools.compress(results, returned))
        values = [value for value, own in zip(results, returned, strict=True) if not own]
        # A mutation is a `copy_`, which converts and broadcasts.
        written = [
            torch.empty_like(tensors[i]).copy_(x) for i, x in zip(updates, values, strict=True)
        ]
        return [*filter(torch.is_tensor, user_outputs), *written]

    with torch.no_grad():
        function = Function(run, arguments.tensors)
    args, kwargs = trees.describe(exported.call_spec.in_spec, iter(arguments.leaves))["items"]
    program = Program(
        _lower(function, [*(weight.spec for weight in arguments.weights), *inputs]),
        arguments.weights,
        inputs,
        function.random,
        [spec_of(x, "a result") for x in user_outputs if torch.is_tensor(x)],
        updates,
        [Check(check.error.__name__.lstrip("_"), check.message) for check in function.checks],
        args,
        kwargs,
        trees.describe(exported.call_spec.out_spec, _leaves(user_outputs)),
    )
    weights = list(map(to_host, arguments.tensors[:count]))
    return Converted(program, weights, exported.call_spec.out_spec)
