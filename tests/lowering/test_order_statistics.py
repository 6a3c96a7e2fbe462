"""Ties, NaN and signed zeros in sorting, searching and scans."""

import math

import pytest
import torch
from support import XLA, assert_like_eager, unbounded

NAN, INF = math.nan, math.inf
ROWS = torch.tensor(
    [[2, -NAN, 0.0, -0.0, 2, INF, NAN, -INF], [1, 3, 1, 3, 0, 3, 1, 2], [NAN] * 8, [-INF] * 8]
)

CASES = {
    "sort": lambda x: x.sort(stable=True),
    "descending sort": lambda x: x.sort(stable=True, descending=True),
    "largest": lambda x: x.topk(4).values,
    "smallest": lambda x: x.topk(7, largest=False).values,
    "kthvalue": lambda x: x.kthvalue(7).values,
    "median": lambda x: x.median(1),
    "nanmedian": lambda x: x.nanmedian(1).values,
    "mode": lambda x: x[1].mode(),
    "cummax": lambda x: x.cummax(1),
    "cummin": lambda x: x.cummin(1),
    "logcumsumexp": lambda x: x.flip(1).logcumsumexp(1),
    "left search": lambda x: torch.searchsorted(x.sort().values, x),
    "right search": lambda x: torch.bucketize(x, x[0].sort().values, right=True),
    "histc": lambda x: x.histc(3, 0, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_ties_and_nan(name):
    assert_like_eager(CASES[name], ROWS)


def test_smallest_integers_include_the_minimum():
    assert_like_eager(lambda x: x.topk(2, largest=False), torch.tensor([5, -(2**63), 0, 2**63 - 1]))


def test_integer_edges_are_searched_for_a_fraction():
    assert_like_eager(lambda edges: torch.searchsorted(edges, 2.5), torch.arange(5))


def test_a_sorter_out_of_range_raises():
    edges = torch.arange(3.0, device=XLA)
    with pytest.raises(IndexError, match="searchsorted"):
        torch.searchsorted(edges, edges, sorter=unbounded([0, 1, 3])).cpu()


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_histc_counts_integers_as_cuda_does(dtype):
    ids = torch.tensor([0, 3, 3, 1, 4, 3], dtype=dtype).to("xla")
    counts = torch.histc(ids, bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (dtype, [1, 1, 0, 3])
    assert torch.histc(ids, bins=2).tolist() == [2, 4]
