"""Picks samples from PyTorch's operator database and moves them between devices."""

import itertools
import random
from typing import Any, NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map

# The wrapper hides that an operator draws random numbers, which is what the harness looks for.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

_FOREACH = [
    *database.foreach_unary_op_db,
    *database.foreach_binary_op_db,
    *database.foreach_pointwise_op_db,
    *database.foreach_reduce_op_db,
    *database.foreach_other_op_db,
]
OPERATORS = {info.full_name: info for info in [*database.op_db, *_FOREACH]}

# Some operators have thousands of samples, and making them would take longer than running three.
_MAX_CANDIDATES = 200


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: Any  # The `SampleInput`.

    @staticmethod
    def of(source):
        return Sample((source.input, *source.args), dict(source.kwargs), source)

    def __str__(self):
        def brief(item):
            if not isinstance(item, torch.Tensor):
                return item
            return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"

        return str(tree_map(brief, (self.args, self.kwargs))).replace("'", "")[:200]


def is_foreach(info):
    return info.name.startswith("_foreach_")


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def shuffled(info, dtype, seed, requires_grad=False, among=_MAX_CANDIDATES):
    torch.manual_seed(0)
    random.seed(0)
    options = {"num_input_tensors": [3]} if is_foreach(info) else {}
    found = info.sample_inputs_func(info, "cpu", dtype, requires_grad, **options)
    found = list(itertools.islice(found, among))
    random.Random(f"{seed} {info.full_name}").shuffle(found)
    return found


def _copy(tensor, device, widen):
    """Keeps strides and offset, and the storage around the tensor, which `as_strided` can see."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    dtype = plain.dtype
    if widen and (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.complex128 if dtype.is_complex else torch.float64
    stored = plain.untyped_storage().nbytes() // plain.itemsize
    if plain.is_contiguous() and stored == plain.numel():
        copy = plain.to(device, dtype, copy=True)
    else:
        whole = plain.as_strided((stored,), (1,), 0).to(device, dtype, copy=True)
        copy = whole.as_strided(plain.shape, plain.stride(), plain.storage_offset())
    return copy.requires_grad_(tensor.requires_grad)


def moved(sample, device, *, widen=False, on_host=()):
    """A copy of `sample`. `on_host` has the positions of arguments that stay on the CPU."""

    def move(item):
        if isinstance(item, torch.Tensor):
            return _copy(item, device, widen)
        if isinstance(item, torch.nn.Module):
            return item
        return device if isinstance(item, str | torch.device) and str(item) == "cpu" else item

    def move_all(tree):
        return tree_map(move, tree, is_leaf=lambda item: isinstance(item, torch.Size))

    args = tuple(arg if i in on_host else move_all(arg) for i, arg in enumerate(sample.args))
    return Sample(args, move_all(sample.kwargs), sample.source)


def lengthened(sample, old, new):
    """Each dimension of size `old` grows to `new`. Floats do not just repeat, or they would tie."""

    def lengthen(item):
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided:
            return item
        longer = item.detach()
        for dim in (dim for dim, size in enumerate(item.shape) if size == old):
            more = longer.index_select(dim, torch.arange(new - old) % old)
            if more.is_floating_point():
                more *= 1 - torch.rand_like(more) / 16
            longer = torch.cat([longer, more], dim)
        return longer.requires_grad_(item.requires_grad)

    def lengthen_all(tree):
        return tree_map(lengthen, tree, is_leaf=lambda item: isinstance(item, torch.Size))

    return Sample(lengthen_all(sample.args), lengthen_all(sample.kwargs), sample.source)
