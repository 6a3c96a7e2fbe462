"""Faster forms of an operator that suit one platform, beside its portable StableHLO form."""

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from torch._ops import OpOverload

from torch_xlaplugin._base import processor
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering import sharding
from torch_xlaplugin._lowering.specs import TORCH_DTYPES, cast, widened

_TARGET = "xlaplugin_call_aten"
_SMALL_PRODUCT = "xlaplugin_small_product"
_BARRIER = "xlaplugin_barrier"
_REGROUP = "xlaplugin_regroup"
_PUT = "xlaplugin_put"
_NONE, _TENSOR, _INT, _FLOAT, _BOOL, _LIST, _TEXT, _DEVICE = range(8)

_MIN_PIECES = 4
MIN_MEMBERS = 16  # Fewer small arrays are not worth joining.
MAX_SMALL_SUM = 1 << 14
MIN_ELEMENTS_FOR_A_THREAD = 1 << 16

ALL_GPUS = range(1000)

_portable = ContextVar("portable", default=False)
_mesh: ContextVar[Any] = ContextVar("mesh", default=None)
_capability: ContextVar[int] = ContextVar("capability", default=0)

for _name in _TARGET, _SMALL_PRODUCT, _BARRIER, _REGROUP, _PUT:
    _handler = jax.ffi.pycapsule(getattr(ctypes.CDLL(_C.__file__), _name))
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")


@contextmanager
def portable() -> Iterator[None]:
    """Programs lowered in this block are pure StableHLO: fit to export, shard and analyse."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


@contextmanager
def sharded(factors: Sequence[int], batches: Mapping[int, Sequence[int]]) -> Iterator[None]:
    """XLA cannot partition a library's kernel, so only those of `heads` are kept in this block.

    `batches` has, by its size, the factors that a batch is likely to be split over.
    """
    token = _mesh.set((factors, batches))
    try:
        yield
    finally:
        _mesh.reset(token)


@contextmanager
def lowering_for(device: Any) -> Iterator[None]:
    """Programs lowered in this block may use what only some GPUs have, if `device` has it."""
    token = _capability.set(int(getattr(device, "compute_capability", "0").replace(".", "")))
    try:
        yield
    finally:
        _capability.reset(token)


# A call is traced once and lowered many times, so the choice has to wait until lowering.
_choice = Primitive("by_platform")
_choice.multiple_results = True
_choice.def_abstract_eval(lambda *_, results, **__: results)


def _by_batch_and_head(form: Any, context: Any, batch: int, heads: int) -> Any:
    """Every split gives the same values. One that is not the operands' own costs messages."""
    factors, batches = _mesh.get()
    sizes, preferred = [batch, heads], batches.get(batch, ())
    axes: tuple[list[int], list[int]] = [], []
    for factor in dict.fromkeys([*preferred, *range(len(factors))]):
        dims = (
            dim
            for dim in ((0, 1) if factor in preferred else (1, 0))
            if sizes[dim] % factors[factor] == 0
        )
        if (dim := next(dims, None)) is not None:
            sizes[dim] //= factors[factor]
            axes[dim].append(factor)

    def spec(x: Any) -> Any:
        return sharding.partition_spec(
            tuple(tuple(own) * (n > 1) for own, n in zip(axes, x.shape, strict=False))
        )

    return sharding.on_each_device(
        form, factors, tuple(map(spec, context.avals_in)), list(map(spec, context.avals_out))
    )


def _lower_choice(
    context: Any, *operands: Any, forms: Any, gpus: range, heads: Any, results: Any
) -> Any:
    platforms = context.platforms or context.module_context.platforms
    table = dict(forms)
    if _capability.get() not in gpus:
        table.pop("cuda", None)
    specific = len(platforms) == 1 and platforms[0] in table and not _portable.get()
    form = table[platforms[0] if specific else None]
    is_manual = getattr(context.module_context.axis_context, "manual_axes", None)
    if specific and _mesh.get() and not is_manual:
        form = _by_batch_and_head(form, context, *heads) if heads else table[None]
    return mlir.lower_fun(form)(context, *operands)


mlir.register_lowering(_choice, _lower_choice)

Form = Callable[..., Sequence[Array]]


def are_fixed(*arrays: Any) -> bool:
    """Only a program that is exported has open sizes, and that needs no platform's own form."""
    return all(isinstance(size, int) for x in arrays for size in x.shape)


def by_platform(
    operands: Sequence[Array],
    default: Form,
    *,
    gpus: range = ALL_GPUS,
    heads: tuple[int, ...] | None = None,
    **specific: Form | None,
) -> list[Array]:
    """`default(*operands)`, or the form named for the platform, which must give the same.

    The `cuda` form is for the compute capabilities in `gpus`, where 86 stands for 8.6. `heads` is
    for work that splits along the first two dimensions of all arrays, into at most so many parts.
    """
    forms = [(platform, form) for platform, form in specific.items() if form]
    if not forms:
        return list(default(*operands))
    results = [jax.core.ShapedArray(r.shape, r.dtype) for r in jax.eval_shape(default, *operands)]
    table = (None, default), *forms
    return _choice.bind(*operands, forms=table, gpus=gpus, heads=heads, results=tuple(results))


def barrier(arrays: Sequence[Array]) -> list[Array]:
    """`arrays`, all computed before any is used, and of unknown origin."""

    def opaque(*arrays: Array) -> Sequence[Array]:
        specs = [ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        aliases = {index: index for index in range(len(arrays))}
        return jax.ffi.ffi_call(_BARRIER, specs, input_output_aliases=aliases)(*arrays)

    return by_platform(arrays, lambda *arrays: lax.optimization_barrier(arrays), cpu=opaque)


def split(x: Array, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """The elements of `x` in order, as arrays of these shapes.

    A slice would be fused into its reader, offset and all. On the CPU this keeps the readers'
    kernels equal, and XLA compiles equal kernels once.
    """

    def slices(x: Array) -> list[Array]:
        return list(map(lax.reshape, lax.split(x.ravel(), list(map(math.prod, shapes))), shapes))

    copies = jax.ffi.ffi_call(_REGROUP, [ShapeDtypeStruct(shape, x.dtype) for shape in shapes])
    return by_platform([x], slices, cpu=copies if len(shapes) >= _MIN_PIECES else None)


def join(arrays: Sequence[Array]) -> Array:
    """The elements of all, in one vector. They have one dtype."""

    def concatenated(*arrays: Array) -> list[Array]:
        return [jnp.concatenate([x.ravel() for x in arrays])]

    like = ShapeDtypeStruct([sum(x.size for x in arrays)], arrays[0].dtype)
    copies = jax.ffi.ffi_call(_REGROUP, [like])
    return by_platform(arrays, concatenated, cpu=copies if len(arrays) >= _MIN_PIECES else None)[0]


def is_small(x: Any) -> bool:
    """Whether to `join` and `split` it takes less than a buffer or a kernel of its own."""
    return 0 < x.size * x.dtype.itemsize <= 1 << 14


def put(written: Array, x: Array, places: Array, values: Array, stopped: Array) -> Array:
    """`written`, which is `x` with `values` at these flat `places`, or as it was if `stopped`."""
    in_place = jax.ffi.ffi_call(
        _PUT, [ShapeDtypeStruct(x.shape, x.dtype)], input_output_aliases={0: 0}
    )
    operands = [written, x, places, values, stopped]
    return by_platform(
        operands, lambda written, *_: [written], cpu=lambda _, *rest: in_place(*rest)
    )[0]


def total(x: Array, axes: Sequence[int]) -> Array:
    """`x.sum(axes)`."""
    if not are_fixed(x):
        return x.sum(axes)
    rows = math.prod(x.shape[: len(axes)])
    is_leading = tuple(axes) == tuple(range(len(axes))) and 1 < rows < x.size

    # XLA:CPU sums a small array's columns one by one, and computes its operand again to do so.
    def as_product(x: Array) -> list[Array]:
        return [(jnp.ones(rows, x.dtype) @ x.reshape(rows, -1)).reshape(x.shape[len(axes) :])]

    # A large one it goes through in strides, which takes five times as long as ATen does.
    def by_aten(x: Array) -> list[Array]:
        like = ShapeDtypeStruct([x.size // rows], x.dtype)
        split = 1 if like.size >= rows else 0
        arguments = [operand(x.reshape(rows, -1), split), [0], False, None]
        slices = min(max(rows, like.size), x.size // MIN_ELEMENTS_FOR_A_THREAD)
        results = {0: result(like, 0 if split else None)}
        (y,) = call_aten(torch.ops.aten.sum.dim_IntList, arguments, results, slices)
        return [y.reshape(x.shape[len(axes) :])]

    form = as_product if x.size <= MAX_SMALL_SUM else by_aten
    suits = is_leading and x.dtype in (jnp.float32, jnp.float64)
    return by_platform([x], lambda x: [x.sum(axes)], cpu=form if suits else None)[0]


class Stored(NamedTuple):
    """An operand of `call_aten`, or the shape and dtype of a result."""

    array: Any
    # The dimension along which threads share it out. A result with none is the sum of theirs.
    split: int | None = None
    order: Sequence[int] | None = None  # Of the dimensions in memory, outermost first.

    @property
    def dims(self) -> Sequence[int]:
        return self.order or range(len(self.array.shape))

    def describe(self) -> list[int]:
        shape, strides, step = self.array.shape, [0] * len(self.dims), 1
        for dim in reversed(self.dims):
            strides[dim], step = step, step * shape[dim]
        code, split = (
            _C.code_of(TORCH_DTYPES[self.array.dtype]),
            -1 if self.split is None else self.split,
        )
        return [code, len(shape), *shape, len(shape), *strides, split]


def _describe(argument: Any) -> list[int]:
    if isinstance(argument, Stored):
        return [_TENSOR, *argument.describe()]
    if isinstance(argument, list):
        return [_LIST, len(argument), *(word for item in argument for word in _describe(item))]
    if isinstance(argument, str):
        return [_TEXT, len(argument.encode()), *argument.encode()]
    if isinstance(argument, torch.dtype):
        return [_INT, _C.code_of(argument)]
    if isinstance(argument, torch.device):
        return [_DEVICE]
    if isinstance(argument, float):
        return [_FLOAT, int(np.float64(argument).view(np.int64))]
    if argument is None:
        return [_NONE]
    return [_BOOL if isinstance(argument, bool) else _INT, argument]


def call_aten(
    op: OpOverload,
    arguments: Sequence[Any],
    results: dict[int, Stored],
    slices: int,
    may_fail: bool = False,
) -> list[Array]:
    """Runs ATen's CPU kernel inside the program, in at most `slices` parts that threads share.

    `results` picks return values by position. An `out=` overload writes straight into them, which
    needs them all. The position ~i stands for the new value of argument i.

    If it `may_fail`, a last result says whether it has. Otherwise its error is the whole run's.
    """
    operands = [
        x
        for item in arguments
        for x in (item if isinstance(item, list) else [item])
        if isinstance(x, Stored)
    ]
    words = [slices, may_fail, *(word for argument in arguments for word in _describe(argument))]
    for position, wanted in results.items():
        words += [position, *wanted.describe()]
    specs = [
        ShapeDtypeStruct([result.array.shape[dim] for dim in result.dims], result.array.dtype)
        for result in results.values()
    ]
    found = jax.ffi.ffi_call(_TARGET, specs + [ShapeDtypeStruct((), bool)] * may_fail)(
        *(lax.transpose(operand.array, operand.dims) for operand in operands),
        name=op._schema.name,
        overload=op._schema.overload_name,
        words=np.array(words, np.int64),
    )
    pairs = zip(found, results.values(), strict=False)
    arrays = [lax.transpose(array, np.argsort(result.dims).tolist()) for array, result in pairs]
    return [*arrays, *found[len(arrays) :]]


def small_product(a: Array, b: Array) -> list[Array]:
    """`a @ b` in float32 on CPU, for matrices that are not empty and fit the nearest caches."""
    like = ShapeDtypeStruct((len(a), b.shape[1]), jnp.float32)
    return [jax.ffi.ffi_call(_SMALL_PRODUCT, like)(cast(a, jnp.float32), cast(b, jnp.float32))]


def operand(x: Array, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """In float32 if `x` is narrower: ATen would widen each number every time it reads it."""
    return Stored(cast(x, widened(x.dtype)), split, order)


def result(like: Any, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    return Stored(ShapeDtypeStruct(like.shape, widened(like.dtype)), split, order)


def for_products(dtype: Any) -> np.dtype:
    return dtype if dtype == jnp.bfloat16 and processor.has_bfloat16() else widened(dtype)


def factor(x: Array, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """An `operand` of a product or convolution, which stays bfloat16 where that is faster."""
    return Stored(cast(x, for_products(x.dtype)), split, order)


def product(like: Any, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """A `result` of such factors."""
    return Stored(ShapeDtypeStruct(like.shape, for_products(like.dtype)), split, order)
