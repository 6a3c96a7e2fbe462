"""What `mark_sharding` returns: an alias of the tensor, with access to its shards."""

import copy
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch

from torch_xlaplugin._distributed import marks
from torch_xlaplugin._distributed import shards as _shards
from torch_xlaplugin._lowering.ir.sharding import Spec
from torch_xlaplugin._runtime import client


@dataclass
class XLAShard:
    """A CPU copy of one device's shard. `unpadded_data` is `data` without its padding."""

    data: torch.Tensor  # All shards have one shape, with zeros after the tensor's end.
    indices: list[slice] | EllipsisType  # Its place in the tensor, or `...` for a whole replica.
    shard_device: str
    replica_id: int

    @property
    def unpadded_data(self) -> torch.Tensor:
        if isinstance(self.indices, EllipsisType):
            return self.data
        return self.data[tuple(map(slice, _shards.extent(tuple(self.indices))))]

    @unpadded_data.setter
    def unpadded_data(self, values: torch.Tensor) -> None:
        self.unpadded_data.copy_(values)


class XLAShardedTensor(torch.Tensor):
    """An alias of `global_tensor`. Operators on it give plain tensors."""

    global_tensor: torch.Tensor
    mesh_shape: tuple[int, ...] | None = None
    partition_spec: tuple[Any, ...] | None = None
    _marked_with: Spec = ()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, elem: torch.Tensor) -> "XLAShardedTensor":
        alias: Any = elem.as_subclass(cls)
        alias.global_tensor = getattr(elem, "global_tensor", elem)
        return alias

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.global_tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.global_tensor, memo)

    @property
    def grad(self) -> torch.Tensor | None:
        # The alias is a leaf of its own if it was told to require a gradient after the mark.
        own = super().grad if self.is_leaf else None
        return self.global_tensor.grad if own is None else own

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if self.is_leaf and self.requires_grad:
            torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]
        else:
            self.global_tensor.grad = value

    def _spec(self) -> Spec:
        spec = marks.spec_of(self)
        return self._marked_with if spec is None and not marks.covers_storage(self) else spec or ()

    @property
    def sharding_spec(self) -> str:
        """The sharding in XLA's notation, such as `{devices=[2,1]0,1}` or `{replicated}`."""
        return _shards.describe(self._spec(), self.ndim)

    @property
    def local_shards(self) -> list[XLAShard]:
        """A copy of the shard on each device of this process. It runs what is pending."""
        spec = self._spec()
        buffers = _shards.buffers(self, spec)
        return [
            XLAShard(
                _shards.to_host(buffers[place.device]),
                list(place.window) if spec else ...,
                client.name_of(place.device),
                place.replica,
            )
            for place in _shards.local_places(self.shape, spec)
        ]

    def load_local_shards_(self, shards: list[XLAShard]) -> None:
        """Sets the tensor from one shard for each device of this process."""
        spec = self._spec()
        places = _shards.local_places(self.shape, spec)
        given = {shard.shard_device: shard.unpadded_data for shard in shards}
        wanted = {client.name_of(place.device): _shards.extent(place.window) for place in places}
        if (found := {name: tuple(data.shape) for name, data in given.items()}) != wanted:
            raise ValueError(f"The tensor needs shards of {wanted}, but got {found}.")
        by_corner = {_shards.corner(p.window): given[client.name_of(p.device)] for p in places}
        _shards.write(self, spec, lambda window: by_corner[_shards.corner(window)])
