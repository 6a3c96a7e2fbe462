"""An optimizer's step counts on the device, as elements of one vector.

A count with a storage of its own costs a GPU a kernel at every step, and the host two buffers.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xlaplugin._torch.optimizers.groups import Tensors


def pack(states: Sequence[dict[str, Any]], device: torch.device) -> None:
    """Moves the "step" of each state into one storage. Counts on the CPU need no program."""
    steps = [state["step"].reshape(()).float() for state in states]
    if not all(step.is_cpu for step in steps):
        steps = [step.to(device) for step in steps]
    for state, step in zip(states, torch.stack(steps).to(device), strict=True):
        state["step"] = step


def by_storage(tensors: Tensors) -> list[Tensors]:
    # Packed counts are views of one vector, which is much quicker to see than their storage.
    if tensors and (base := tensors[0]._base) is not None and all(t._base is base for t in tensors):
        return [tensors]
    groups: dict[int, Tensors] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    return list(groups.values())


def are_packed(steps: Tensors, device: torch.device) -> bool:
    """torch.compile cannot see storages, so under it any counts on the device pass as packed."""
    if torch.compiler.is_compiling():
        return all(step.device == device for step in steps)
    return len(by_storage(steps)) == 1 and steps[0].device == device


def advance(steps: Tensors, skip: torch.Tensor | None) -> None:
    """Adds 1 to each, unless the 0-dim bool `skip` is true."""
    amount: Any = 1 if skip is None else ~skip
    if torch.compiler.is_compiling():
        for step in steps:
            step.add_(amount)
        return
    for group in by_storage(steps):
        first = group[0]
        counts = first.as_strided((first.untyped_storage().nbytes() // first.itemsize,), (1,), 0)
        if len(group) == len(counts):
            counts.add_(amount)
        else:
            is_due = torch.zeros(len(counts), device="cpu")
            is_due[[step.storage_offset() for step in group]] = 1
            counts.add_(is_due.to(first.device) * amount)
