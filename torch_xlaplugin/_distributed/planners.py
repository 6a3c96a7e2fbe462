"""Planners with which `torch.distributed.checkpoint` writes and reads a process's own shards.

The files are torch's, so a checkpoint loads on any mesh, and on the CPU with torch's own planner.
"""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, metadata, planner
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from torch_xlaplugin._distributed import marks, shards
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._runtime import placements


class _Chunks(torch.Tensor):
    """Wraps an xla tensor in the protocol by which torch's planners find a tensor's shards."""

    tensor: torch.Tensor
    spec: Spec | None
    places: dict[tuple[int, ...], shards.Place]  # By the offsets at which the shard starts.
    parts: dict[tuple[int, ...], Any]

    def __new__(cls, tensor: torch.Tensor) -> "_Chunks":
        self = torch.empty_like(tensor, device="meta").as_subclass(cls)
        self.tensor, self.spec = tensor.detach(), marks.spec_of(tensor)
        places = shards.local_places(tensor.shape, self.spec or ())
        filled = (place for place in places if all(shards.extent(place.window)))
        self.places = {shards.corner(place.window): place for place in filled}
        return self

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [
            metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(shards.extent(p.window)))
            for corner, p in self.places.items()
        ]

    def __create_write_items__(self, fqn: str, _: Any) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]


class _Saved(_Chunks):
    def __init__(self, tensor: torch.Tensor) -> None:
        # Computed here, since every process must take part but only some will write the shards.
        buffers = shards.buffers(tensor, self.spec or ())
        self.parts = {corner: buffers[place.device] for corner, place in self.places.items()}

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        corner = tuple(index.offset)
        unpadded = tuple(map(slice, shards.extent(self.places[corner].window)))
        return shards.to_host(self.parts[corner])[unpadded].contiguous()


class _Loaded(_Chunks):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.parts = {}

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        if (corner := tuple(index.offset)) not in self.parts:
            extent = shards.extent(self.places[corner].window)
            self.parts[corner] = torch.empty(extent, dtype=self.dtype, device="cpu")
        return self.parts[corner]

    def commit(self) -> None:
        parts, self.parts = self.parts, {}
        if self.spec:
            shards.write(self.tensor, self.spec, lambda window: parts[shards.corner(window)])
        else:
            self.tensor.copy_(*parts.values())


def _wrap_xla_tensors(kind: type[_Chunks], state_dict: dict[str, Any]) -> dict[str, Any]:
    if not (placements.is_spmd() and any(getattr(x, "is_xla", False) for x in state_dict.values())):
        return state_dict
    executor.run_pending()
    return {
        name: kind(value) if getattr(value, "is_xla", False) and value.numel() else value
        for name, value in state_dict.items()
    }


def snapshot(state: Any) -> Any:
    """Copies a state dict to the host, for another thread to save while training goes on."""
    if isinstance(state, Stateful):
        return snapshot(state.state_dict())
    if isinstance(state, Mapping):
        return {key: snapshot(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(snapshot, state))
    if not isinstance(state, torch.Tensor):
        return copy.deepcopy(state)
    if isinstance(state, DTensor):
        return DTensor(snapshot(state.to_local()), state._spec, requires_grad=False)
    if not (placements.is_spmd() and state.device.type == "xla" and state.numel()):
        return state.detach().to("cpu", copy=True)
    executor.run_pending()
    saved = _Saved(state)
    saved.parts = {corner: np.array(part) for corner, part in saved.parts.items()}
    return saved


class SPMDSavePlanner(DefaultSavePlanner):
    """Makes `torch.distributed.checkpoint.save` write only this process's shards."""

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self.state_dict = _wrap_xla_tensors(_Saved, self.state_dict)


class SPMDLoadPlanner(DefaultLoadPlanner):
    """Makes `torch.distributed.checkpoint.load` read only this process's shards."""

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(*args, **kwargs)
        self.state_dict = _wrap_xla_tensors(_Loaded, self.state_dict)

    def finish_plan(self, new_plan: planner.LoadPlan) -> planner.LoadPlan:
        self._unread = Counter(item.dest_index.fqn for item in new_plan.items)
        return super().finish_plan(new_plan)

    def commit_tensor(self, read_item: planner.ReadItem, tensor: torch.Tensor) -> None:
        name = read_item.dest_index.fqn
        self._unread[name] -= 1
        if isinstance(target := self.state_dict[name], _Loaded) and not self._unread[name]:
            target.commit()


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Gives a new optimizer its state, sharded, for a checkpoint to be loaded into."""
    _init_optim_state(optimizer)
    executor.run_pending()
    return optimizer
