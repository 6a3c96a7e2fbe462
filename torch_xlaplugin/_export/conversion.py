"""Turns an `ExportedProgram` into a `Program` and its weights."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from torch_xlaplugin._export import dynamic_shapes, interpreter, trees
from torch_xlaplugin._export.arguments import Arguments, placeholder_values, share_memory, spec_of
from torch_xlaplugin._export.sizes import Sizes, is_dynamic, refuse_conditions
from torch_xlaplugin._lowering.frontend.tracing import trace
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.arrays import to_host
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES, Layout, Operand, cast
from torch_xlaplugin._lowering.selection import portable
from torch_xlaplugin_loader import _bytecode
from torch_xlaplugin_loader._program import SEED, Check, Program, Range, Spec
from torch_xlaplugin_loader._trees import Tree

# JAX has no lowering rules for a platform of this name, so it uses its generic ones, not LAPACK.
_NO_PLATFORM = "stablehlo"


def _refuse_storage_access(exported: ExportedProgram) -> None:
    """The program gets only a tensor's elements, and not the rest of its storage."""
    if any("as_strided" in str(node.target) for node in exported.graph.nodes):
        for node, x in placeholder_values(exported).items():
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
        is_array = isinstance(value, Spec)
        yield {"kind": "array", "index": next(indices)} if is_array else trees.constant(value)


def _bytecode_of(forward: Callable[..., Any], specs: Sequence[Any], dynamic: bool) -> bytes:
    try:
        with jax.enable_x64(True), portable():
            jitted = jax.jit(forward, keep_unused=True)
            if dynamic:
                exported = jax.export.export(jitted, platforms=[_NO_PLATFORM])(*specs)
                text = _bytecode.without_assertions(exported.mlir_module())
            else:
                text = jitted.trace(*specs).lower(lowering_platforms=(_NO_PLATFORM,)).as_text()
            # The text has no locations, which would carry this machine's paths into the file.
            bytecode = _bytecode.from_text(text)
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


def _functional(exported: ExportedProgram, dynamic: bool) -> ExportedProgram:
    """Turns the program's mutations into outputs, and its autocast regions into explicit casts."""
    try:
        with warnings.catch_warnings():
            # torch deprecates `LeafSpec` and still uses it.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return exported.run_decompositions(dynamic_shapes.decompositions() if dynamic else {})
    except AssertionError as error:
        if not share_memory(placeholder_values(exported).values()):
            raise
        raise NotImplementedError(
            "torch cannot turn the program's in-place changes into results. It never can if a "
            "changed buffer or input shares memory with another: clone one of them."
        ) from error


class _Lowered(NamedTuple):
    bytecode: bytes
    inputs: list[Spec]
    random: bool
    outputs: list[Any]  # The user's outputs, with a `Spec` in place of each tensor.
    checks: list[checks.Check]
    sizes: dict[str, Range]


def _split_outputs(
    exported: ExportedProgram, results: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The user's outputs, and the new values of what the program changes."""
    is_own = [spec.kind is OutputKind.USER_OUTPUT for spec in exported.graph_signature.output_specs]
    pairs = list(zip(results, is_own, strict=True))
    return [x for x, own in pairs if own], [x for x, own in pairs if not own]


def _input_specs(arguments: Arguments) -> list[Spec]:
    return [spec_of(x, f"input {index}") for index, x in enumerate(arguments.inputs)]


def _lower_static(exported: ExportedProgram, arguments: Arguments, updates: list[int]) -> _Lowered:
    _refuse_storage_access(exported)
    inputs = _input_specs(arguments)
    outputs: list[Any] = []

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results = interpreter.run(exported.graph_module, arguments.for_graph(tensors))
        own, values = _split_outputs(exported, results)
        outputs.extend(spec_of(x, "a result") if torch.is_tensor(x) else x for x in own)
        # A mutation is a `copy_`, which converts and broadcasts.
        written = [
            torch.empty_like(tensors[i]).copy_(x) for i, x in zip(updates, values, strict=True)
        ]
        return [*filter(torch.is_tensor, own), *written]

    operands = [
        Operand(layout.shape, layout.strides, layout.dtype, index)
        for index, layout in enumerate(map(Layout.of, arguments.tensors))
    ]
    with torch.no_grad():
        call = Call("forward", operands, trace(run, operands, name_checks=True))

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        results, flags = call.emit([arrays[i] for i in call.reads], arrays[len(operands) :])
        return [*results, jnp.stack(flags)] if flags else results

    specs = [*(weight.spec for weight in arguments.weights), *inputs, *[SEED] * call.random]
    bytecode = _bytecode_of(forward, [jax.ShapeDtypeStruct(*spec) for spec in specs], dynamic=False)
    return _Lowered(bytecode, inputs, call.random, outputs, call.checks, {})


def _lower_dynamic(exported: ExportedProgram, arguments: Arguments, updates: list[int]) -> _Lowered:
    sizes = Sizes(exported, arguments.inputs)
    inputs = [
        x._replace(shape=tuple(map(sizes.of_input, x.shape))) for x in _input_specs(arguments)
    ]
    tags = (getattr(node.target, "tags", ()) for node in exported.graph.nodes)
    random = any(torch.Tag.nondeterministic_seeded in each for each in tags)
    outputs: list[Any] = []
    found: list[checks.Check] = []

    def forward(*arrays: Any) -> list[jax.Array]:
        seed = arrays[-1] if random else jnp.int64(0)
        emitter = dynamic_shapes.Emitter(exported.graph_module, sizes, seed)
        returned = emitter.run(*arguments.for_graph(arrays), enable_io_processing=False)
        own, values = _split_outputs(exported, returned)
        if any(map(jax.export.is_symbolic_dim, own)):
            raise NotImplementedError("The program returns a dynamic size. Return it as a tensor.")
        results = [x for x in own if isinstance(x, jax.Array)]
        outputs[:] = (
            Spec(tuple(n if isinstance(n, int) else None for n in x.shape), x.dtype)
            if isinstance(x, jax.Array)
            else x
            for x in own
        )
        results += (
            jnp.broadcast_to(cast(x, arrays[i].dtype), arrays[i].shape)
            for i, x in zip(updates, values, strict=True)
        )
        found[:] = (check for check, _ in emitter.checks)
        return [*results, jnp.stack([flag for _, flag in emitter.checks])] if found else results

    specs = [
        jax.ShapeDtypeStruct(list(map(sizes.for_jax, x.shape)), JAX_DTYPES[x.dtype])
        for x in arguments.tensors
    ]
    bytecode = _bytecode_of(forward, specs + [jax.ShapeDtypeStruct(*SEED)] * random, dynamic=True)
    return _Lowered(bytecode, inputs, random, outputs, found, sizes.ranges)


def _has_dynamic_shapes(exported: ExportedProgram) -> bool:
    values = placeholder_values(exported)
    for node, value in values.items():
        if is_dynamic(value) and not torch.is_tensor(value):
            raise NotImplementedError(
                f"The input {node.name!r} is a number that may change. Pass a tensor."
            )
    return any(map(is_dynamic, values.values()))


def convert(exported: ExportedProgram) -> tuple[Program, list[np.ndarray], Any]:
    """The program, the values of its weights, and the pytree spec of its results."""
    if dynamic := _has_dynamic_shapes(exported):
        refuse_conditions(exported)
    examples = tree_leaves(exported.example_inputs or ())
    exported = _functional(exported, dynamic)
    arguments = Arguments(exported, examples)
    updates = [
        arguments.updated(spec.kind, str(spec.target))
        for spec in exported.graph_signature.output_specs
        if spec.kind is not OutputKind.USER_OUTPUT
    ]
    lowered = (_lower_dynamic if dynamic else _lower_static)(exported, arguments, updates)
    args, kwargs = trees.describe(exported.call_spec.in_spec, iter(arguments.leaves))["items"]
    program = Program(
        lowered.bytecode,
        arguments.weights,
        lowered.inputs,
        lowered.random,
        [x for x in lowered.outputs if isinstance(x, Spec)],
        updates,
        [Check(check.error.__name__.lstrip("_"), check.message) for check in lowered.checks],
        args,
        kwargs,
        trees.describe(exported.call_spec.out_spec, _leaves(lowered.outputs)),
        lowered.sizes,
    )
    weights = list(map(to_host, arguments.tensors[: len(arguments.weights)]))
    return program, weights, exported.call_spec.out_spec
