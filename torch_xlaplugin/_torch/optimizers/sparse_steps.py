"""Steps of SparseAdam and Adagrad whose shapes do not depend on how many rows a batch repeats.

Both optimizers coalesce the gradient first. Here each entry instead gets the sum of all entries
with its index. torch's code then updates a copy of those rows, so duplicates write back one value.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xlaplugin._torch import sparse
from torch_xlaplugin._torch.optimizers.groups import Tensors


def _as_rows(grad: torch.Tensor) -> torch.Tensor:
    places, values = sparse.places(grad), grad._values()
    first = torch.searchsorted(places.sort().values, places)
    sums = torch.zeros_like(values).index_add_(0, first, values)[first]
    return sparse.coo(torch.arange(len(sums), device=sums.device)[None], sums, sums.shape, True)


def on_rows(count: int) -> Callable[..., None]:
    """Wraps a function that takes the parameters, their gradients and `count` lists of state."""

    def step(
        theirs: Callable[..., None], params: Tensors, grads: Tensors, *rest: Any, **options: Any
    ) -> None:
        lists, grads, copies = [list(params), *map(list, rest[:count])], list(grads), []
        for i, grad in enumerate(grads):
            if grad.is_sparse and grad.device.type == "xla" and not grad.is_coalesced():
                grads[i], rows = _as_rows(grad), tuple(grad._indices())
                for tensors in lists:
                    whole, tensors[i] = tensors[i], tensors[i][rows]
                    copies.append((whole, rows, tensors[i]))
        theirs(lists[0], grads, *lists[1:], *rest[count:], **options)
        for whole, rows, part in copies:
            whole.index_put_(rows, part)

    return step
