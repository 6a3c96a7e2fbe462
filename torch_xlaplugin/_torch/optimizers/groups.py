"""What an optimizer holds."""

from collections.abc import Iterator

import torch

Tensors = list[torch.Tensor]


def parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
