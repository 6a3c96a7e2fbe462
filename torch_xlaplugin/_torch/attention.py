"""The kinds of attention that torch allows only on the devices it knows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nested._internal import ops

_library = torch.library.Library("aten", "IMPL")


def check_flex_device(theirs: Callable[..., None], query: torch.Tensor, *others: Any) -> None:
    if query.device.type != "xla":
        theirs(query, *others)


def jagged(
    theirs: Callable[..., Any],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Pads each sequence to the longest, where torch would use a strided nested tensor."""
    operands = query, key, value
    is_usual = all(
        x.is_nested and x.ndim == 4 and x._ragged_idx == 2 and x.lengths() is None for x in operands
    )
    if query.device.type != "xla" or attn_mask is not None or not is_usual:
        return theirs(*operands, attn_mask, dropout_p, is_causal, **options)

    def padded(x: Any) -> torch.Tensor:
        size = x.size(0), x._get_max_seqlen(), x.size(1), x.size(3)
        return x.transpose(1, 2).to_padded_tensor(0, size).transpose(1, 2)

    q, k, v = map(padded, operands)
    keys, queries = (torch.arange(x.shape[2], device=x.device) for x in (k, q))
    mask = keys < key.offsets().diff()[:, None, None, None]
    mask = mask & (keys <= queries[:, None]) if is_causal else mask
    y = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, **options).transpose(1, 2)
    offsets, places = query.offsets(), torch.arange(query.values().shape[1], device=y.device)
    row = torch.searchsorted(offsets, places, right=True) - 1
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": q.shape[2]}
    values = y[row, places - offsets[row]]
    return torch.nested.nested_tensor_from_jagged(values, offsets, **lengths).transpose(1, 2)


def register() -> None:
    _library.impl(
        "_nested_get_jagged_dummy", lambda x: ops._nested_get_jagged_dummy(None), "PrivateUse1"
    )
