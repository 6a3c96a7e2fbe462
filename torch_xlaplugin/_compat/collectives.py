"""The collectives of `xla_model`. `pin_layout` is accepted, and layouts are always pinned."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_xlaplugin._compat import moving
from torch_xlaplugin._distributed import collectives, hosts
from torch_xlaplugin._executor import steps
from torch_xlaplugin._runtime import peers, world

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"
_REDUCTIONS = (REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX)

Groups = Sequence[Sequence[int]] | None
_Tensors = TypeVar("_Tensors", torch.Tensor, list[torch.Tensor])


def _check_reduction(reduce_type: str) -> None:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"Unknown reduction {reduce_type!r}: use one of {', '.join(_REDUCTIONS)}.")


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


def _as_rows(tensor: torch.Tensor, dim: int, count: int, group: peers.Group) -> torch.Tensor:
    if count != len(group) or tensor.size(dim) % count:
        raise ValueError(
            f"Dimension {dim} of a tensor of shape {list(tensor.shape)} must split evenly into one "
            f"part for each of the {len(group)} ranks. The number of parts given is {count}."
        )
    return tensor.unflatten(dim, (count, tensor.size(dim) // count)).movedim(dim % tensor.ndim, 0)


def _joined(rows: torch.Tensor, dim: int) -> torch.Tensor:
    dim %= rows.ndim - 1
    return rows.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _each(function: Callable[[torch.Tensor], torch.Tensor], inputs: Any, outputs: Any) -> Any:
    if not isinstance(inputs, list | tuple):
        return function(inputs) if outputs is None else outputs.copy_(function(inputs))
    pairs = zip(inputs, outputs or [None] * len(inputs), strict=True)
    return [_each(function, *pair) for pair in pairs]


def all_reduce(
    reduce_type: str,
    inputs: _Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> _Tensors:
    """Reduces over all ranks, then scales. A tensor gives a new one; a list is changed in place."""
    _check_reduction(reduce_type)
    group = collectives.own_group(groups)
    if isinstance(inputs, torch.Tensor):
        return _scaled(collectives.apply(f"all_reduce:{reduce_type}", inputs, group), scale)
    collectives.all_reduce_(reduce_type, inputs, group)
    if scale != 1:
        with torch.no_grad():
            for tensor in inputs:
                tensor.copy_(tensor * scale)
    return inputs


def all_gather(
    value: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
) -> _Tensors:
    """Concatenates the ranks' tensors along `dim`. Tensors with no dimensions give a vector."""
    group = collectives.own_group(groups)

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        tensor.size(dim)  # A bad dimension raises before anything is sent.
        if len(group) == 1:
            return tensor.clone()
        return _joined(collectives.apply("all_gather", tensor, group), dim)

    return _each(gather, value, output)


def reduce_scatter(
    reduce_type: str,
    input: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
) -> _Tensors:
    """Reduces and scales, and gives each rank its part along `scatter_dim`."""
    _check_reduction(reduce_type)
    group = collectives.own_group(groups)

    def scatter(tensor: torch.Tensor) -> torch.Tensor:
        rows = _as_rows(tensor, scatter_dim, shard_count, group)
        return _scaled(collectives.apply(f"reduce_scatter:{reduce_type}", rows, group), scale)

    return _each(scatter, input, output)


def all_to_all(
    value: torch.Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> torch.Tensor:
    """Sends each rank its part along one dimension, and joins what arrives along another."""
    group = collectives.own_group(groups)
    value.size(concat_dimension)  # A bad dimension raises before anything is sent.
    rows = _as_rows(value, split_dimension, split_count, group)
    return _joined(collectives.apply("all_to_all", rows, group), concat_dimension)


def collective_permute(value: torch.Tensor, pairs: Sequence[Sequence[int]]) -> torch.Tensor:
    """Sends along each `(source, target)`. A rank that is no target gets zeros."""
    group = collectives.own_group(None)
    if any(len(pair) != 2 for pair in pairs) or any(
        len(set(side) & set(group)) != len(pairs) for side in zip(*pairs, strict=True)
    ):
        raise ValueError(
            f"pairs={pairs} must be (source, target) ranks below {len(group)}, with none a source "
            "twice or a target twice."
        )
    if not pairs:
        return torch.zeros_like(value)
    return collectives.apply("permute", value, group, [int(r) for pair in pairs for r in pair])


def collective_broadcast(
    tensors: Sequence[torch.Tensor],
    root_ordinal: int = 0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> None:
    """Overwrites `tensors` with those of the root."""
    collectives.broadcast_(list(tensors), root_ordinal, collectives.own_group(groups))


def broadcast_master_param(model: torch.nn.Module) -> None:
    """Gives every rank the parameters and buffers of rank 0, and ends the step."""
    collective_broadcast([*model.parameters(), *model.buffers()])
    steps.sync()


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Waits on the host for all the processes, or for `replicas`, and gives each one's payload."""
    group, me = tuple(replicas or peers.everyone()), world.current()
    if me.rank not in group or len(set(group) & set(peers.everyone())) != len(group):
        raise ValueError(
            f"replicas={replicas} must be different ranks below {me.size}, with this one, "
            f"{me.rank}, among them."
        )
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise TypeError(f"The payload of a rendezvous is bytes, but got {type(payload).__name__}.")
    return hosts.rendezvous(str(tag), bytes(payload), group)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """Calls `reduce_fn` on the list of every process's `data`, with its tensors on the CPU."""
    payloads = rendezvous(tag, pickle.dumps(moving.to_cpu(data)))
    return reduce_fn([pickle.loads(payload) for payload in payloads])
