"""Helpers that several test files use."""

import contextlib
import copy
import math
import os
import subprocess
import sys
import textwrap
from unittest import mock

import jax.numpy as jnp
import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin import runtime
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.shapes import bucketing
from torch_xlaplugin._executor.tiering import policy
from torch_xlaplugin._lowering.dynamic import interpreter
from torch_xlaplugin.debug import metrics

XLA = torch.device("xla", 0)


MODES = ("compile", "interpret", "recorded")
every_mode = pytest.mark.usefixtures("execution")


@contextlib.contextmanager
def running(execution):
    """Under "recorded", a call that has run in one step is recorded in the next, to interpret."""
    before = runtime.execution()
    with contextlib.ExitStack() as stack:
        stack.callback(runtime.set_execution, before)
        _C.demote_all()
        runtime.set_execution("auto" if execution == "recorded" else execution)
        if execution == "recorded":
            never = mock.patch.object(policy, "cost_ns", lambda _: math.inf)
            always = mock.patch.multiple(
                policy.Policy,
                ran_eagerly=lambda _, log: log.promote(log.all) or policy.NEW,
                compile_early=lambda _: None,
                _claim=lambda *_: False,
            )
            stack.enter_context(never)
            stack.enter_context(always)
        yield


@contextlib.contextmanager
def spoiled_padding():
    """Each primitive finds NaN, or a wild index, in all the padding of its operands."""
    apply = interpreter._apply

    def spoiled(padder, x):
        if not x.dynamic:
            return x
        dtype = x.array.dtype
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        fill = jnp.iinfo(dtype).max - 1 if is_integer else True if dtype == jnp.bool else math.nan
        return x._replace(array=padder.masked(x, fill=fill))

    def spoiling(padder, eqn, operands):
        return apply(padder, eqn, [spoiled(padder, x) for x in operands])

    # The usual floors would only make the tests slow.
    floors = mock.patch.object(bucketing, "_FLOORS", (16,))
    with mock.patch.object(interpreter, "_apply", spoiling), floors:
        yield


def to(device, tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(to("cpu", actual), to("cpu", expected), equal_nan=True, **tolerances)


def assert_like_eager(function, *arguments, **tolerances):
    """`function` gives the same on the device as on the CPU, with no fallback."""
    actual = function(*to(XLA, arguments))
    assert_close(actual, function(*to("cpu", arguments)), **tolerances)
    assert metrics.executed_fallback_ops() == [], metrics.executed_fallback_ops()


def twins(module):
    return module, copy.deepcopy(module).to(XLA)


def unbounded(integers, device=XLA):
    """They come from floats, so their bounds are unknown and only the program can check them."""
    return torch.as_tensor(integers).double().to(device).long()


def too_much(x):
    """A number, for which a matrix of several times the device's memory has to be held."""
    side = int(xm.get_memory_info()["bytes_limit"] ** 0.5)
    huge = x.flatten()[0] * torch.rand(side, side, device=x.device)
    return (huge @ huge).max()


def samples(metric):
    data = metrics.metric_data(metric)
    return data[0] if data else 0


def run_python(program, *, check=True, **environment):
    """Runs `program` in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert not check or run.returncode == 0, run.stderr
    return run


def latest_program():
    """As it was lowered for this platform."""
    return next(reversed(executor.programs.entries.values())).lower().as_text()


def calls(kernel):
    """How often the latest program calls a CPU kernel of this name."""
    return latest_program().count(f'::{kernel}"')


def whole_numbers(shape):
    """Every sum of their products is exact. None is 0, so no weight looks like a mask."""
    return (torch.randint(1, 4, shape) * (torch.randint(2, shape) * 2 - 1)).float()


def attended(q, k, v, grad, mask=None, causal=False, scale=None):
    """Attention's result, and the gradients of its operands."""
    leaves = [x.requires_grad_() for x in (q, k, v)]
    y = torch.nn.functional.scaled_dot_product_attention(
        *leaves, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return y, *torch.autograd.grad(y, leaves, grad)
