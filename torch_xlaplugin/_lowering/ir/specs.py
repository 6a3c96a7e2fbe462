"""Descriptions of tensors and numbers, and the dtypes that torch and JAX share."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch._prims_common import is_non_overlapping_and_dense_or_false

from torch_xlaplugin._lowering.ir.rounding import rounded

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
JAX_DTYPES: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): jnp.dtype(getattr(jnp, name)) for name in _NAMES.split()
}
TORCH_DTYPES = {ours: theirs for theirs, ours in JAX_DTYPES.items()}


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """A dtype that XLA lacks is stored as its bits; only the CPU fallback computes with it."""
    return JAX_DTYPES[dtype] if dtype in JAX_DTYPES else np.dtype(f"uint{8 * dtype.itemsize}")


class NotLowerable(Exception):  # noqa: N818 (a verdict, which users never see)
    """This call has to run through the CPU fallback."""


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        """The layout of a fresh tensor like `tensor`, which has no gaps or overlaps."""
        if not is_non_overlapping_and_dense_or_false(tensor):
            return Layout.contiguous(tensor.shape, tensor.dtype)
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype) -> "Layout":
        spans = [size or 1 for size in shape]
        strides = (math.prod(spans[dim + 1 :]) for dim in range(len(spans)))
        return Layout(tuple(shape), tuple(strides), dtype)

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jax_dtype(self.dtype))

    def empty(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Operand(Layout):
    """An xla tensor among the arguments of a call."""

    index: int


@dataclass(frozen=True, repr=False)
class Number:
    """A Python number or a 0-dim CPU tensor among the arguments of a call."""

    index: int | None  # Among the node's scalars. None if the value is part of the signature.
    value: complex  # The first value seen. If `index` is set, each node has its own.
    example: Any = field(compare=False)  # The argument as torch got it.
    dtype: torch.dtype | None = None  # None for a Python number.

    def __repr__(self) -> str:
        fixed = self.value if self.index is None else type(self.value)
        return f"Number({self.index}, {fixed!r}, {self.dtype})"


# An argument of a described call. Beside these three it may be anything that a schema allows, such
# as an int, a dtype or None.
Argument = Operand | Number | list["Argument"] | Any
Arguments = Sequence[Argument]
# What a call returns: None is an undefined tensor.
Returned = Layout | list[Layout] | int | None


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return [map_leaves(function, item) for item in nested]
    return function(nested)


@functools.cache
def _saturates(dtype: np.dtype) -> bool:
    """Whether torch casts what is too large to the largest value. That depends on its version."""
    return bool(torch.tensor(1e30, device="cpu").to(TORCH_DTYPES[dtype]).float().isfinite())


def cast(value: Any, dtype: Any) -> Array:
    """Converts as torch does."""
    value = jnp.asarray(value)
    if dtype == jnp.bool and value.dtype != dtype:
        return value != 0
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        value = lax.real(value)
    if value.dtype == jnp.bool and jnp.issubdtype(dtype, jnp.floating):
        # XLA would turn a multiplication by it into a select, in which NaN times 0 is 0.
        return lax.convert_element_type(rounded(value.astype(jnp.float32)), dtype)
    narrow = jnp.issubdtype(dtype, jnp.integer) and dtype not in (jnp.int32, jnp.int64, jnp.uint64)
    if narrow and jnp.issubdtype(value.dtype, jnp.floating):
        # XLA saturates where torch wraps around.
        value = lax.convert_element_type(value, jnp.int64)
    if jnp.dtype(dtype).name.startswith("float8") and value.dtype != dtype:
        value = lax.convert_element_type(value, jnp.float32)
        if _saturates(jnp.dtype(dtype)):
            largest = float(jnp.finfo(dtype).max)
            value = jnp.clip(value, -largest, largest)
    return lax.convert_element_type(value, dtype)


def widened(dtype: Any) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in: float32 for the narrower floats."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype
