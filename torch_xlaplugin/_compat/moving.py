"""Moves the tensors of nested data between the host and the device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Keeps the types of containers and their attributes, which torch's pytrees do not."""

    def mapped(item: Any) -> Any:
        return map_tensors(function, item)

    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, Mapping):
        return _with_values(data, {key: mapped(value) for key, value in data.items()})
    if isinstance(data, tuple) and hasattr(data, "_make"):
        return data._make(map(mapped, data))
    if isinstance(data, list | tuple):
        return type(data)(map(mapped, data))
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        result = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(result, field.name, mapped(getattr(data, field.name)))
        return result
    return data


def _with_values(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return values
    result = copy.copy(mapping)
    for key, value in values.items():
        result[key] = value
    return result


def to_device(data: Any, sharding: Any = None) -> Any:
    """`sharding` applies to tensors with its number of dimensions. A dict gives one per key."""
    if isinstance(sharding, Mapping):
        if not isinstance(data, Mapping) or sharding.keys() - data.keys():
            found = (
                f"has {list(data)}" if isinstance(data, Mapping) else f"is a {type(data).__name__}"
            )
            raise ValueError(
                f"input_sharding has the keys {list(sharding)}, but the batch {found}."
            )
        return _with_values(data, {k: to_device(v, sharding.get(k)) for k, v in data.items()})

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if sharding and sharding.can_apply(tensor):
            return sharding._send(tensor)
        if sharding and sharding.minibatch and tensor.ndim:
            # Each process has only its own rows, so the tensor cannot be replicated.
            whole = [None] * (tensor.ndim - 1)
            by_rows = (sharding.partition_spec[0], *whole)
            return dataclasses.replace(sharding, partition_spec=by_rows)._send(tensor)
        return tensor.to("xla", non_blocking=True)

    return map_tensors(send, data)


def to_cpu(data: Any) -> Any:
    """Equal views of one storage, such as tied weights, share one copy on the CPU."""
    copies: dict[Any, torch.Tensor] = {}

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "xla":
            return tensor
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = tensor.untyped_storage().data_ptr(), view, tensor.is_conj(), tensor.is_neg()
        if key not in copies:
            copies[key] = tensor.detach().cpu()
        return copies[key]

    return map_tensors(fetch, data)
