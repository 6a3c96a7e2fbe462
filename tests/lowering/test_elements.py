"""A vector whose elements are read one by one."""

import pytest
import torch
from support import assert_like_eager


def backwards(elements):
    return torch.stack(list(elements)[::-1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_each_element_keeps_its_place(dtype):
    assert_like_eager(backwards, (torch.arange(11) % 3).to(dtype))


def written_in_between(x):
    before = backwards(x)
    x[3:] += 1
    return before, backwards(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: backwards(x[2:]),
        lambda x: backwards([*x, x[1], x[1]]),
        lambda x: backwards(x.view(torch.int32)),
        lambda x: backwards(torch.complex(x, x).conj()),
        lambda x: backwards(torch.complex(x, -x).conj().imag),
        lambda x: backwards(element.log() for element in (x.abs() * 100).exp()),  # It overflows.
        written_in_between,
    ],
)
def test_whatever_the_views_are(function):
    assert_like_eager(function, torch.linspace(-2, 2, 9))


def test_a_choice_that_changes_from_step_to_step():
    x = torch.arange(9.0)
    for first in range(4):
        assert_like_eager(lambda x, first=first: backwards(x[first : first + 6]), x)
