"""Works around the cases that XLA's partitioner gets wrong.

Each guard replaces one JAX primitive while a program of several devices is lowered, so it
covers every operator that is built on that primitive. `tests/conformance/run.py --sharded SEED`
finds the cases.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Lowered, Wrapped

from torch_xlaplugin._lowering import numerics
from torch_xlaplugin._lowering.ir import sharding

Bind = Callable[..., Array]


def _high_product(x: Array, y: Array) -> Array:
    """The partitioner fails on the instruction for `mulhi`, of which random numbers are made."""
    if x.dtype.itemsize == 8:
        raise NotImplementedError("XLA cannot partition the high half of a 64-bit product")
    wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
    return (x.astype(wide) * y.astype(wide) >> 8 * x.dtype.itemsize).astype(x.dtype)


class _Guards:
    def __init__(self, factors: Sequence[int]) -> None:
        self._mesh = sharding.abstract_mesh(factors)
        self._devices = math.prod(factors)

    def _whole(self, x: Array, dims: Container[int]) -> Array:
        """Constrains `x` not to be split along `dims`. XLA chooses for the other dimensions."""
        spec = [None if dim in dims else PartitionSpec.UNCONSTRAINED for dim in range(x.ndim)]
        if None not in spec:
            return x
        return lax.with_sharding_constraint(x, NamedSharding(self._mesh, PartitionSpec(*spec)))

    def scatter(self, bind: Bind, x: Array, index: Array, updates: Array, **params: Any) -> Array:
        """The padding of indices that are split unevenly would be scattered too."""
        windows = params["dimension_numbers"].update_window_dims
        listed = [dim for dim in range(updates.ndim) if dim not in windows]
        uneven = [dim for dim, size in enumerate(index.shape[:-1]) if size % self._devices]
        index = self._whole(index, [*uneven, index.ndim - 1])
        return bind(x, index, self._whole(updates, [listed[dim] for dim in uneven]))

    def scatter_extreme(self, bind: Bind, x: Array, *operands: Array, **params: Any) -> Array:
        """A maximum or minimum across devices drops NaNs."""
        return bind(x, *(self._whole(operand, range(operand.ndim)) for operand in operands))

    def extreme(self, bind: Bind, x: Array, axes: Sequence[int], **params: Any) -> Array:
        """A maximum or minimum across devices drops NaNs."""
        result = bind(x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return result
        return lax.select(lax.reduce_or(x != x, axes), lax.full_like(result, np.nan), result)

    def xor(self, bind: Bind, x: Array, axes: Sequence[int], **params: Any) -> Array:
        """No collective reduces by xor."""
        return bind(self._whole(x, axes))

    def convolution(self, bind: Bind, x: Array, kernel: Array, **params: Any) -> Array:
        """The borders that devices exchange can be wrong, and so can any split of groups."""
        of_x, of_kernel, of_result = params["dimension_numbers"]
        if params["batch_group_count"] > 1:
            return self._summed_in_parts(bind, (x, of_x[1]), (kernel, of_kernel[1]))
        # Each spec names the batch, or the kernel's outputs, then the features, and then space.
        is_grouped = params["feature_group_count"] > 1
        x = self._whole(x, of_x[1 if is_grouped else 2 :])
        kernel = self._whole(kernel, of_kernel[0 if is_grouped else 2 :])
        return self._whole(bind(x, kernel), of_result[1 if is_grouped else 2 :])

    def _summed_in_parts(self, bind: Bind, *operands: tuple[Array, int]) -> Array:
        """A grouped convolution's weight gradient. Each device sums over its part of the batch."""
        axes = self._mesh.axis_names
        arrays, specs = [], []
        for array, dim in operands:
            extra = -array.shape[dim] % self._devices
            arrays.append(jnp.pad(array, [(0, extra * (d == dim)) for d in range(array.ndim)]))
            specs.append(PartitionSpec(*[None] * dim, axes))
        return jax.shard_map(
            lambda *parts: lax.psum(bind(*parts), axes),
            mesh=self._mesh,
            in_specs=tuple(specs),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(*arrays)

    def fft(self, bind: Bind, x: Array, **params: Any) -> Array:
        """XLA:CPU's transform needs a layout that the collectives around it do not keep."""
        flat = self._whole(x.ravel(), [0])
        result = bind(self._whole(lax.optimization_barrier(flat).reshape(x.shape), range(x.ndim)))
        flat = lax.optimization_barrier(self._whole(result, range(x.ndim)).ravel())
        return self._whole(flat, [0]).reshape(result.shape)

    def rules(self) -> Iterable[tuple[Any, Any]]:
        table: dict[Any, Any] = {
            (lax.scatter_p, lax.scatter_add_p, lax.scatter_sub_p, lax.scatter_mul_p): self.scatter,
            (lax.scatter_max_p, lax.scatter_min_p): self.scatter_extreme,
            (lax.reduce_max_p, lax.reduce_min_p): self.extreme,
            (lax.reduce_xor_p,): self.xor,
            (lax.conv_general_dilated_p,): self.convolution,
            (lax.fft_p,): self.fft,
        }
        for primitives, guard in table.items():
            yield from ((p, functools.partial(_lower_guarded, p, guard)) for p in primitives)


def _lower_guarded(primitive: Any, guard: Any, context: Any, *operands: Any, **params: Any) -> Any:
    bind = functools.partial(primitive.bind, **params)
    # Inside a `shard_map` there is nothing left to partition.
    is_manual = getattr(context.module_context.axis_context, "manual_axes", None)
    guarded = bind if is_manual else lambda *arrays: guard(bind, *arrays, **params)
    # Within its guard, the primitive has JAX's own rule again.
    plain = numerics.with_rules(context)
    return mlir.lower_fun(guarded, multiple_results=False)(plain, *operands)


def lower(
    jitted: Wrapped, arguments: Iterable[jax.ShapeDtypeStruct], factors: Sequence[int] = ()
) -> Lowered:
    """`jitted.lower`, for a program of several devices. With no `factors`, nothing is split."""
    rules = [(lax.mulhi_p, mlir.lower_fun(_high_product, multiple_results=False))]
    rules += _Guards(factors).rules() if factors else ()
    return numerics.lower(jitted, arguments, rules)
