"""A function of xla tensors that is recorded as one node, whatever its size."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xlaplugin._base.extension import _C  # noqa: F401 (defines the operator)
from torch_xlaplugin._lowering.frontend.registry import decomposes, infers

_OPERATOR = torch.ops.xlaplugin.region.default

_ids = itertools.count()
_regions: weakref.WeakValueDictionary[int, "Region"] = weakref.WeakValueDictionary()


class Region:
    """`function(tensors, sizes)` must be pure. It runs once for each new set of shapes."""

    def __init__(self, function: Callable[[list[torch.Tensor], list[int]], list[torch.Tensor]]):
        self.function = function
        self._id = next(_ids)
        self._is_lowerable = True
        _regions[self._id] = self

    def __call__(self, tensors: list[torch.Tensor], sizes: list[int]) -> Sequence[torch.Tensor]:
        if self._is_lowerable:
            try:
                return _OPERATOR(self._id, tensors, sizes)
            except NotImplementedError:
                # Something inside needs the host, and the operator has no CPU kernel to fall to.
                self._is_lowerable = False
        return self.function(tensors, sizes)


@decomposes(_OPERATOR)
def _expand(ident: int, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    return _regions[ident].function(tensors, sizes)


@infers(_OPERATOR)
def _(*arguments: Any) -> Any:
    raise NotImplementedError  # Expanding the region gives the shapes.
