"""Sparse tensors, whose indices and values are dense xla tensors.

Entries are coalesced only where necessary, because their number then depends on values. An operator
that is not here runs through the CPU fallback.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_COO, _COMPRESSED, _DENSE = "SparsePrivateUse1", "SparseCsrPrivateUse1", "PrivateUse1"
_MEAN = 1

# The CPU's kernels for these only call other operators.
_BORROWED = {
    (_COO, "SparseCPU"): """
        _coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims
        _sparse_coo_tensor_with_dims_and_tensors _to_sparse_csr _values abs clone copy_
        copy_sparse_to_sparse_ dense_dim div.Tensor div_.Tensor empty.memory_format empty_like
        indices is_coalesced mv neg neg_ pow.Tensor_Scalar resize_as_sparse_ sparse_dim
        sparse_resize_ sparse_resize_and_clear_ sqrt sum values zero_
    """,
    (_COMPRESSED, "SparseCsrCPU"): """
        _nnz _to_sparse _to_sparse.sparse_dim ccol_indices clone col_indices copy_ crow_indices
        dense_dim empty.memory_format empty_like resize_as_sparse_ row_indices sparse_dim sum values
    """,
    (_DENSE, "CPU"): "_to_sparse _to_sparse.sparse_dim _to_sparse_csr",
}

_KERNELS: list[tuple[str, str, Callable[..., Any]]] = []
_library = torch.library.Library("aten", "IMPL")


def _implements(name: str, *keys: str) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        _KERNELS.extend((name, key, function) for key in keys or [_COO])
        return function

    return register


def coo(indices: Tensor, values: Tensor, size: Any, is_coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, size, check_invariants=False, is_coalesced=is_coalesced
    )


def _entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of `x` in the COO layout."""
    if x.layout in (torch.sparse_csr, torch.sparse_csc) and x.ndim == 2:
        is_csr = x.layout == torch.sparse_csr
        parts = (
            (x.crow_indices(), x.col_indices()) if is_csr else (x.ccol_indices(), x.row_indices())
        )
        return torch._convert_indices_from_csr_to_coo(*parts, transpose=not is_csr), x.values()
    x = x if x.is_sparse else x.cpu().to_sparse().to(x.device)
    return x._indices(), x._values()


def _with_values(csr: Tensor, values: Tensor) -> Tensor:
    parts = csr.crow_indices().clone(), csr.col_indices().clone()
    return torch.sparse_csr_tensor(*parts, values, csr.shape, check_invariants=False)


def places(x: Tensor) -> Tensor:
    """The row-major flat index of each entry of a COO tensor."""
    flat = x._indices().new_zeros(x._nnz())
    for row, size in zip(x._indices(), x.shape, strict=False):
        flat = flat * size + row
    return flat


def _check_devices(*tensors: Tensor) -> None:
    if len(devices := {str(x.device) for x in tensors}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {sorted(devices)}"
        )


def _check_shapes(name: str, a: Tensor, b: Tensor) -> None:
    _check_devices(a, b)
    if a.shape != b.shape:
        raise RuntimeError(
            f"{name}: expected tensors of one size, but got {list(a.shape)} and {list(b.shape)}"
        )


def _accumulate(dense: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    if not len(indices):
        return dense.add_(values.sum(0))
    if len(indices) == 1:
        return dense.index_add_(0, indices[0], values.to(dense.dtype))
    return dense.index_put_(tuple(indices), values.to(dense.dtype), accumulate=True)


@_implements("_to_dense", _COO, _COMPRESSED)
def _to_dense(
    x: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> Tensor:
    if dtype is not None:
        raise RuntimeError("dtype argument is not supported by sparse_to_dense")
    return _accumulate(torch.zeros(x.shape, dtype=x.dtype, device=x.device), *_entries(x))


@_implements("_coalesce")
def _coalesce(x: Tensor) -> Tensor:
    distinct, group = places(x).unique(return_inverse=True)
    indices, values = x._indices(), x._values()
    merged = values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, group, values)
    indices = indices.new_empty(len(indices), len(distinct)).index_copy_(1, group, indices)
    return coo(indices, merged, x.shape, is_coalesced=True)


@_implements("add.Tensor", _COO)
def _add(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not x.is_sparse:
        return _add_in_place(x.to(torch.result_type(x, other), copy=True), other, alpha=alpha)
    if not (isinstance(other, Tensor) and other.is_sparse):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    _check_shapes("add", x, other)
    values = torch.cat([x._values(), other._values() * alpha if alpha != 1 else other._values()])
    total = coo(torch.cat([x._indices(), other._indices()], 1), values, x.shape)
    # A running sum would otherwise grow without end.
    return total.coalesce() if values.numel() > 8 * x.numel() else total


@_implements("add_.Tensor", _COO)
def _add_in_place(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not torch.can_cast(dtype := torch.result_type(x, other), x.dtype):
        raise RuntimeError(
            f"Can't convert result type {dtype} to output {x.dtype} in add operation"
        )
    if x.is_sparse:
        return x.copy_(_add(x, other, alpha=alpha))
    _check_shapes("add", x, other)
    values = other._values() if alpha == 1 else other._values() * alpha
    return _accumulate(x, other._indices(), values)


_implements("sub.Tensor")(lambda x, other, *, alpha=1: _add(x, other, alpha=-alpha))
_implements("sub_.Tensor")(lambda x, other, *, alpha=1: _add_in_place(x, other, alpha=-alpha))


@_implements("sparse_mask", _COO, _COMPRESSED)
def _masked(x: Tensor, mask: Tensor) -> Tensor:
    _check_shapes("sparse_mask", x, mask)
    if mask.layout == torch.sparse_csr and mask.ndim == 2:
        return _with_values(mask, x.to_dense()[tuple(_entries(mask)[0])])
    if not mask.is_sparse:
        return x.cpu().sparse_mask(mask.cpu()).to(x.device)
    indices = mask._indices().clone()
    return coo(indices, x.to_dense()[tuple(indices)], mask.shape, mask.is_coalesced())


@_implements("mul.Tensor")
def _multiply(a: Any, b: Any) -> Tensor:
    x, other = (a, b) if isinstance(a, Tensor) and a.is_sparse else (b, a)
    if isinstance(other, Tensor) and other.ndim:
        if torch.broadcast_shapes(x.shape, other.shape) != x.shape or other.is_sparse:
            return (x.cpu() * other.cpu()).to(x.device)
        other = other.expand(x.shape)[tuple(x._indices())]
    return coo(x._indices().clone(), x._values() * other, x.shape, x.is_coalesced())


_implements("mul_.Tensor")(lambda x, other: x.copy_(_multiply(x, other)))


@_implements("mm", _COO, _COMPRESSED)
def _mm(a: Tensor, b: Tensor) -> Tensor:
    _check_devices(a, b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        shapes = (f"{x.dtype}{list(x.shape)}" for x in (a, b))
        raise RuntimeError("{} and {} cannot be multiplied as matrices".format(*shapes))
    if a.layout == torch.strided:
        return _mm(b.t(), a.t()).t().contiguous()
    if b.layout != torch.strided or a.dense_dim():
        return torch.mm(a.cpu(), b.cpu()).to(a.device)
    (rows, columns), values = _entries(a)
    terms = b.index_select(0, columns) * values[:, None]
    return b.new_zeros(a.shape[0], b.shape[1]).index_add_(0, rows, terms)


@_implements("addmm", _COO, _COMPRESSED)
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _mm(a, b) * alpha
    return torch.add(product, x, alpha=beta) if beta else product


@_implements("sparse_sampled_addmm", _COMPRESSED)
def _sampled_addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    is_plain = x.layout == torch.sparse_csr and a.ndim == b.ndim == 2 and len(b) == a.shape[1]
    if not (is_plain and x.shape == (len(a), b.shape[1])):
        on_cpu = torch.sparse.sampled_addmm(x.cpu(), a.cpu(), b.cpu(), beta=beta, alpha=alpha)
        return on_cpu.to(x.device)
    (rows, columns), values = _entries(x)
    products = (a.index_select(0, rows) * b.t().index_select(0, columns)).sum(1) * alpha
    return _with_values(x, torch.add(products, values, alpha=beta) if beta else products)


@_implements("embedding_sparse_backward", _DENSE)
def _embedding_grad(grad: Tensor, index: Tensor, rows: int, padding: int, by_count: bool) -> Tensor:
    """Entries for the padding index are zeroed, not dropped, so that the shape stays static."""
    if by_count:
        raise RuntimeError(
            "embedding_backward: scale_grad_by_freq not supported with sparse gradients"
        )
    index, grad = index.reshape(1, -1).long(), grad.reshape(index.numel(), grad.shape[-1])
    grad = grad.clone() if padding < 0 else grad.masked_fill(index.t() == padding, 0)
    return coo(index.clone(), grad, (rows, grad.shape[1]))


@_implements("_embedding_bag_backward", "AutogradPrivateUse1")
def _bag_grad(grad: Tensor, index: Tensor, offsets: Tensor, bag: Tensor, *rest: Any) -> Tensor:
    sizes, _, rows, by_count, mode, is_sparse, gains, *padding = rest
    if not is_sparse:
        return aten._embedding_bag_backward.default._op_dk(
            torch.DispatchKey.Autograd, grad, index, offsets, bag, *rest
        )
    # The CPU's kernel may have left `bag` empty.
    positions = torch.arange(len(index), dtype=offsets.dtype, device=grad.device)
    bag = torch.searchsorted(offsets, positions, right=True) - 1
    terms = torch.nn.functional.pad(grad, (0, 0, 0, 1))[bag]
    if mode == _MEAN:
        terms = terms / sizes[bag.clamp_max(len(sizes) - 1)].clamp_min(1)[:, None]
    terms = terms if gains is None else terms * gains[:, None]
    return _embedding_grad(terms, index, rows, *padding or [-1], by_count)


def register() -> None:
    """Call this before the recorder claims every operator that has no kernel yet."""
    for (key, theirs), names in _BORROWED.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            kernel = functools.partial(op._op_dk, getattr(torch.DispatchKey, theirs))
            _library.impl(name, kernel, key)
    for name, key, function in _KERNELS:
        _library.impl(name, function, key)
