"""The collectives of `core.functions`. As in torch_xla, their backward sends nothing."""

from typing import Any

import torch

from torch_xlaplugin._compat import collectives
from torch_xlaplugin._distributed.collectives import rank


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, dim: int) -> torch.Tensor:
        ctx.dim, ctx.length = dim, value.size(dim)
        return collectives.all_gather(value, dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.narrow(ctx.dim, rank() * ctx.length, ctx.length), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, groups: collectives.Groups) -> torch.Tensor:
        return collectives.all_reduce(collectives.REDUCE_SUM, value, groups=groups)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """`xm.all_gather`, whose gradient is this rank's slice of the result's gradient."""
    return _Gather.apply(torch.atleast_1d(value), dim)


def all_reduce(
    reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: collectives.Groups = None
) -> torch.Tensor:
    """`xm.all_reduce`, whose gradient stays on this rank. `reduce_type` must be `"sum"`."""
    if reduce_type != collectives.REDUCE_SUM:
        raise NotImplementedError(f"Only 'sum' has a gradient here, not {reduce_type!r}.")
    total = _Sum.apply(value, groups)
    return total if scale == 1 else total * scale
