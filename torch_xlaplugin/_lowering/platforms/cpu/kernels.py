"""How a program calls ATen's CPU kernels, and our own."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax
from torch._ops import OpOverload

from torch_xlaplugin._base import processor
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES, cast, widened

_NONE, _TENSOR, _INT, _FLOAT, _BOOL, _LIST, _TEXT, _DEVICE = range(8)


def handler(name: str) -> str:
    """Makes a function of the extension known to XLA, and gives the name to call it by."""
    symbol = f"xlaplugin_{name}"
    function = jax.ffi.pycapsule(getattr(ctypes.CDLL(_C.__file__), symbol))
    jax.ffi.register_ffi_target(symbol, function, platform="cpu")
    return symbol


_CALL_ATEN = handler("call_aten")


class Stored(NamedTuple):
    """An operand of `call_aten`, or the shape and dtype of a result."""

    array: Any
    # The dimension that is split among threads. A result with none is summed over the threads.
    split: int | None = None
    order: Sequence[int] | None = None  # The dimensions' order in memory, outermost first.

    @property
    def dims(self) -> Sequence[int]:
        return self.order or range(len(self.array.shape))

    def describe(self) -> list[int]:
        shape, strides, step = self.array.shape, [0] * len(self.dims), 1
        for dim in reversed(self.dims):
            strides[dim], step = step, step * shape[dim]
        code = _C.code_of(TORCH_DTYPES[self.array.dtype])
        split = -1 if self.split is None else self.split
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

    With `may_fail`, an extra result says whether the kernel raised. Otherwise the whole run fails.
    """
    items = (x for item in arguments for x in (item if isinstance(item, list) else [item]))
    operands = [x for x in items if isinstance(x, Stored)]
    words = [slices, may_fail, *(word for argument in arguments for word in _describe(argument))]
    for position, wanted in results.items():
        words += [position, *wanted.describe()]
    specs = [
        ShapeDtypeStruct([result.array.shape[dim] for dim in result.dims], result.array.dtype)
        for result in results.values()
    ]
    found = jax.ffi.ffi_call(_CALL_ATEN, specs + [ShapeDtypeStruct((), bool)] * may_fail)(
        *(lax.transpose(operand.array, operand.dims) for operand in operands),
        name=op._schema.name,
        overload=op._schema.overload_name,
        words=np.array(words, np.int64),
    )
    pairs = zip(found, results.values(), strict=False)
    arrays = [lax.transpose(array, np.argsort(result.dims).tolist()) for array, result in pairs]
    return [*arrays, *found[len(arrays) :]]


def channels_last(x: Any) -> tuple[int, ...]:
    return 0, *range(2, len(x.shape)), 1


def operand(x: Array, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """In float32 if `x` is narrower: ATen would widen each number every time it reads it."""
    return Stored(cast(x, widened(x.dtype)), split, order)


def result(like: Any, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    return Stored(ShapeDtypeStruct(like.shape, widened(like.dtype)), split, order)


def matmul_dtype(dtype: Any) -> np.dtype:
    return dtype if dtype == jnp.bfloat16 and processor.has_bfloat16() else widened(dtype)


def mm_operand(x: Array, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """An `operand` of a matmul or convolution, which stays bfloat16 where that is faster."""
    return Stored(cast(x, matmul_dtype(x.dtype)), split, order)


def mm_result(like: Any, split: int | None = None, order: Sequence[int] | None = None) -> Stored:
    """The `result` of a kernel that takes `mm_operand`s."""
    return Stored(ShapeDtypeStruct(like.shape, matmul_dtype(like.dtype)), split, order)
