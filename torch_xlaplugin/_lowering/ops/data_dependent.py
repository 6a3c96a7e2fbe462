"""Operators whose result has a shape, or is a Python value, that depends on the data.

Each reads only a mask or a few numbers to the host. The elements themselves stay on the device.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, ShapeDtypeStruct
from torch import Tensor

from torch_xlaplugin._lowering.frontend.registry import Scalar, aten, infers, lowers, rewrites
from torch_xlaplugin._lowering.ir.checks import require
from torch_xlaplugin._lowering.ir.specs import NotLowerable, Operand


@rewrites(aten.nonzero)
def nonzero(x: Tensor) -> Tensor:
    # Each count would need its own compile, so the host finds the indices.
    return (x if x.dtype == torch.bool else x != 0).cpu().nonzero().to(x.device)


@infers(aten.nonzero_static)
def nonzero_static_result(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    return x.new_empty(size, x.ndim, dtype=torch.int64)  # Meta's is transposed, as CUDA's is.


@lowers(aten.nonzero_static)
def nonzero_static(x: Array, *, size: int, fill_value: Scalar) -> Array:
    if not x.size:
        return fill_value
    places = jnp.stack(jnp.nonzero(x, size=size), 1)
    return jnp.where(jnp.arange(size)[:, None] < (x != 0).sum(), places, fill_value)


@rewrites(aten.equal)
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@rewrites(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero()[:, 0])


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds runs of equal rows: the start of each run, the run of each row, and their lengths."""
    starts = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    starts[1:] = (rows[1:] != rows[:-1]).any(1)
    run_of_row = starts.cumsum(0) - 1
    first = starts.cpu().nonzero()[:, 0]
    lengths = first.diff(append=torch.tensor([len(rows)], device="cpu"))
    return first.to(rows.device), run_of_row, lengths.to(rows.device)


def _lexicographic_order(rows: Tensor) -> Tensor:
    """Each round packs the ranks of two columns into one, so wide rows take few sorts."""
    while rows.shape[1] > 1:
        ordered, order = rows.sort(dim=0)
        steps = torch.zeros_like(order)
        steps[1:] = ordered[1:] != ordered[:-1]
        ranks = torch.empty_like(order).scatter_(0, order, steps.cumsum(0))
        ranks = torch.constant_pad_nd(ranks, (0, rows.shape[1] % 2))
        rows = ranks[:, ::2] * len(rows) + ranks[:, 1::2]
    return rows[:, 0].sort(stable=True).indices


def _unique(
    x: Tensor, dim: int | None, consecutive: bool, with_inverse: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    source, axis = (x.reshape(-1), 0) if dim is None else (x, dim)
    rows = source.movedim(axis, 0).unsqueeze(-1).flatten(1)
    order = None if consecutive else _lexicographic_order(rows)
    first, inverse, counts = _runs(rows if order is None else rows[order])
    if order is not None:
        first, inverse = order[first], torch.empty_like(inverse).scatter_(0, order, inverse)
    inverse = inverse.view(x.shape) if dim is None else inverse
    # Along a dim, the CPU kernel gives both whether or not they are asked for.
    return (
        source.index_select(axis, first),
        inverse if with_inverse or dim is not None else inverse.new_empty(0),
        counts if with_counts or dim is not None else counts.new_empty(0),
    )


def _is_orderable(x: Any, dim: int | None = None) -> bool:
    """Other inputs are left to the CPU kernel, which has an error or a special case for them."""
    if dim is None:
        return not x.dtype.is_complex
    others = [size for axis, size in enumerate(x.shape) if axis != dim % max(len(x.shape), 1)]
    return -len(x.shape) <= dim < len(x.shape) and 0 not in others and not x.dtype.is_complex


@rewrites(aten._unique2, when=lambda x, *_: _is_orderable(x))
def unique(x: Tensor, ordered: bool, inverse: bool, counts: bool) -> tuple[Tensor, ...]:
    return _unique(x, None, False, inverse, counts)


@rewrites(aten._unique, when=lambda x, *_: _is_orderable(x))
def unique_without_counts(x: Tensor, ordered: bool, inverse: bool) -> tuple[Tensor, ...]:
    return _unique(x, None, False, inverse, False)[:2]


@rewrites(aten.unique_dim, when=lambda x, dim, *_: _is_orderable(x, dim))
def unique_dim(x: Tensor, dim: int, ordered: bool, inverse: bool, counts: bool) -> Any:
    return _unique(x, dim, False, inverse, counts)


@rewrites(aten.unique_consecutive, when=lambda x, inverse, counts, dim: _is_orderable(x, dim))
def unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    return _unique(x, dim, True, inverse, counts)


@rewrites(aten.unique_dim_consecutive, when=lambda x, dim, *_: _is_orderable(x, dim))
def unique_dim_consecutive(x: Tensor, dim: int, inverse: bool, counts: bool) -> Any:
    return _unique(x, dim, True, inverse, counts)


def _can_count(x: Any, weights: Any, at_least: int) -> bool:
    whole = not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)
    fits = weights is None or (isinstance(weights, Operand) and weights.shape == x.shape)
    return isinstance(x, Operand) and len(x.shape) == 1 and whole and fits and at_least >= 0


@rewrites(aten.bincount, when=_can_count)
def bincount(x: Tensor, weights: Tensor | None, at_least: int) -> Tensor:
    x = x.long()
    if not len(x):
        return x.new_zeros(at_least)
    low, high = torch.stack([x.min(), x.max()]).tolist()
    if low < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(high + 1, at_least)).index_add_(0, x, weights)


def _lacks_size(repeats: Any, *, output_size: int | None) -> bool:
    is_index = repeats.dtype in (torch.int32, torch.int64)
    return output_size is None and is_index and len(repeats.shape) == 1


@rewrites(aten.repeat_interleave.Tensor, when=_lacks_size)
def repeat_positions_by_reading(repeats: Tensor, *, output_size: None) -> Tensor:
    size, negatives = torch.stack([repeats.sum(), (repeats < 0).sum()]).tolist()
    if negatives:
        raise RuntimeError("repeats can not be negative")
    return aten.repeat_interleave.Tensor(repeats, output_size=size)


@lowers(aten.repeat_interleave.Tensor, probe=False)
def repeat_positions(repeats: Array, *, output_size: int, out: ShapeDtypeStruct) -> Array:
    if repeats.ndim != 1 or repeats.dtype not in (jnp.int32, jnp.int64):
        raise NotLowerable
    require(repeats >= 0, RuntimeError, "got negative repeats")
    message = f"got repeats whose sum is not its output_size, {output_size}"
    require(repeats.sum() == output_size, RuntimeError, message)
    return jnp.zeros(out.shape, out.dtype).at[jnp.cumsum(repeats)].add(1, mode="drop").cumsum()


@lowers(aten._assert_async)
def assert_async(condition: Array, message: str = "") -> None:
    require(condition != 0, RuntimeError, f"failed: {message or 'the tensor is zero'}")
