"""A vector whose elements are read one by one."""

import re

import pytest
import torch
from support import XLA, assert_like_eager

import torch_xlaplugin
from torch_xlaplugin._executor import programs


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


@pytest.mark.skipif(torch_xlaplugin.runtime.device_type() != "CPU", reason="Of XLA:CPU.")
def test_step_counts_on_the_device_take_no_kernel_each():
    def scalar_kernels(count):
        params = [torch.ones(3).to(XLA).requires_grad_() for _ in range(count)]
        for param in params:
            param.grad = torch.ones(3).to(XLA)
        torch.optim.Adam(params, capturable=True).step()
        torch_xlaplugin.sync()
        *_, program = programs._programs.values()
        return len(re.findall(r"f32\[\] fusion\(", program.compiled.result().as_text()))

    assert scalar_kernels(40) == scalar_kernels(20)
