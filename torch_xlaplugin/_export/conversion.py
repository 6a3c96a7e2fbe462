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
from torch_xlaplugin._export.arguments import Arguments, share_memory, spec_of
from torch_xlaplugin._export.functions import Function
from torch_xlaplugin._export.sizes import Sizes, is_open, refuse_conditions
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.arrays import to_host
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES, cast
from torch_xlaplugin._lowering.selection import portable
from torch_xlaplugin_loader import _bytecode
from torch_xlaplugin_loader._program import SEED, Check, Program, Range, Spec
from torch_xlaplugin_loader._trees import Tree

# JAX has no rules for a platform of this name. So it uses its generic ones, and not LAPACK's.
_NO_PLATFORM = "stablehlo"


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
        is_array = isinstance(value, Spec)
        yield {"kind": "array", "index": next(indices)} if is_array else trees.constant(value)


def _bytecode_of(forward: Callable[..., Any], specs: Sequence[Any], has_open_sizes: bool) -> bytes:
    try:
        with jax.enable_x64(True), portable():
            jitted = jax.jit(forward, keep_unused=True)
            if has_open_sizes:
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


def _functional(exported: ExportedProgram, has_open_sizes: bool) -> ExportedProgram:
    """With outputs for its mutations, and explicit casts for its autocast regions."""
    try:
        with warnings.catch_warnings():
            # torch warns of its own use of the class.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return (
                dynamic_shapes.decomposed(exported)
                if has_open_sizes
                else exported.run_decompositions({})
            )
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


class _Lowered(NamedTuple):
    bytecode: bytes
    inputs: list[Spec]
    random: bool
    outputs: list[Any]  # The user's, of which the tensors are described as `Spec`s.
    checks: list[checks.Check]
    sizes: dict[str, Range]


def _parted(exported: ExportedProgram, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The user's outputs, and the new values of what the program changes."""
    is_own = [spec.kind is OutputKind.USER_OUTPUT for spec in exported.graph_signature.output_specs]
    pairs = list(zip(results, is_own, strict=True))
    return [x for x, own in pairs if own], [x for x, own in pairs if not own]


def _input_specs(arguments: Arguments) -> list[Spec]:
    inputs = arguments.tensors[len(arguments.weights) :]
    return [spec_of(x, f"input {index}") for index, x in enumerate(inputs)]


def _with_fixed_sizes(
    exported: ExportedProgram, arguments: Arguments, updates: list[int]
) -> _Lowered:
    _refuse_storage_access(exported)
    inputs = _input_specs(arguments)
    outputs: list[Any] = []

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        own, values = _parted(
            exported, interpreter.run(exported.graph_module, arguments.for_graph(tensors))
        )
        outputs.extend(spec_of(x, "a result") if torch.is_tensor(x) else x for x in own)
        # A mutation is a `copy_`, which converts and broadcasts.
        written = [
            torch.empty_like(tensors[i]).copy_(x) for i, x in zip(updates, values, strict=True)
        ]
        return [*filter(torch.is_tensor, own), *written]

    with torch.no_grad():
        function = Function(run, arguments.tensors)

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        results, flags = function.emit(arrays, arrays[-1] if function.random else None)
        return [*results, jnp.stack(flags)] if flags else results

    specs = [*(weight.spec for weight in arguments.weights), *inputs, *[SEED] * function.random]
    bytecode = _bytecode_of(forward, [jax.ShapeDtypeStruct(*spec) for spec in specs], False)
    return _Lowered(bytecode, inputs, function.random, outputs, function.checks, {})


def _with_open_sizes(
    exported: ExportedProgram, arguments: Arguments, updates: list[int]
) -> _Lowered:
    sizes = Sizes(exported, arguments.tensors[len(arguments.weights) :])
    inputs = [
        x._replace(shape=tuple(map(sizes.of_input, x.shape))) for x in _input_specs(arguments)
    ]
    tags = (getattr(node.target, "tags", ()) for node in exported.graph.nodes)
    random = any(torch.Tag.nondeterministic_seeded in each for each in tags)
    outputs: list[Any] = []
    found: list[checks.Check] = []

    def forward(*arrays: Any) -> list[jax.Array]:
        emitter = dynamic_shapes.Emitter(
            exported.graph_module, sizes, arrays[-1] if random else jnp.int64(0)
        )
        own, values = _parted(
            exported, emitter.run(*arguments.for_graph(arrays), enable_io_processing=False)
        )
        if any(map(jax.export.is_symbolic_dim, own)):
            raise NotImplementedError("The program gives an open size as a number. Give a tensor.")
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
    bytecode = _bytecode_of(forward, specs + [jax.ShapeDtypeStruct(*SEED)] * random, True)
    return _Lowered(bytecode, inputs, random, outputs, found, sizes.ranges)


def _has_open_sizes(exported: ExportedProgram) -> bool:
    values = {
        node.name: node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")
    }
    for name, value in values.items():
        if is_open(value) and not torch.is_tensor(value):
            raise NotImplementedError(
                f"The input {name!r} is a number that may change. Pass a tensor."
            )
    return any(map(is_open, values.values()))


def convert(exported: ExportedProgram) -> Converted:
    if has_open_sizes := _has_open_sizes(exported):
        refuse_conditions(exported)
    examples = tree_leaves(exported.example_inputs or ())
    exported = _functional(exported, has_open_sizes)
    arguments = Arguments(exported, examples)
    updates = [
        arguments.updated(spec.kind, str(spec.target))
        for spec in exported.graph_signature.output_specs
        if spec.kind is not OutputKind.USER_OUTPUT
    ]
    lowered = (_with_open_sizes if has_open_sizes else _with_fixed_sizes)(
        exported, arguments, updates
    )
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
    return Converted(program, weights, exported.call_spec.out_spec)
