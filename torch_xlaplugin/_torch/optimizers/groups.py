"""An optimizer's parameters and gradients, and how they are grouped for its step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

Tensors = list[torch.Tensor]


def parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def gradients(optimizer: torch.optim.Optimizer) -> Tensors:
    return [parameter.grad for parameter in parameters(optimizer) if parameter.grad is not None]


def local_shards(lists: tuple[Tensors, ...]) -> tuple[Tensors, ...]:
    """Replaces each DTensor in an optimizer's lists with its local shard. Step counts come last.

    The result is empty if a gradient or a moment is not sharded as its parameter is.
    """
    if not any(isinstance(param, DTensor) for param in lists[0]):
        return lists
    for alike in zip(*filter(None, lists[:-1]), strict=True):
        splits = {(x.device_mesh, x.placements) if isinstance(x, DTensor) else None for x in alike}
        if len(splits) > 1:
            return ()
    return tuple([getattr(x, "_local_tensor", x) for x in tensors] for tensors in lists)


def by_mesh(theirs: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """Groups for `_foreach_` operators, each of which takes the DTensors of one mesh, or none."""
    first = [] if torch.compiler.is_compiling() else lists[0]
    meshes = [getattr(x, "device_mesh", None) for x in first]
    if len(set(meshes)) < 2 or first[0].device.type != "xla":
        return theirs(lists, with_indices)
    groups = {}
    for mesh in dict.fromkeys(meshes):
        places = [index for index, other in enumerate(meshes) if other == mesh]
        picked = [tensors and [tensors[index] for index in places] for tensors in lists]
        for (device, dtype), (found, indices) in theirs(picked, with_indices).items():
            groups[device, (dtype, mesh)] = found, [places[index] for index in indices]
    return groups
