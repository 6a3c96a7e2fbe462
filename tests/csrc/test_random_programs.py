"""Random programs of views, writes, dtype changes, cuts and reads must do what the CPU does.
They switch between the ways to run at random points.

This is the guard for the storage design and for buffer donation.
"""

import contextlib
import copy
import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support import MODES, XLA, running

import torch_xlaplugin as xla

# Values stay small whole numbers or are only moved, so every comparison is exact.
DTYPES = [torch.float32, torch.int64, torch.int32, torch.float64, torch.int16, torch.uint8]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.uint8]
SHAPES = [(12,), (3, 4), (2, 3, 2), (4, 1, 4), (2, 2), ()]


def _dim(x, n):
    return n % max(x.dim(), 1)


def _sliced(x, n):
    dim = _dim(x, n)
    start = n // 3 % max(x.shape[dim], 1)
    return x[(slice(None),) * dim + (slice(start, None if n % 5 else -1, 1 + n // 7 % 2),)]


def _strided(x, n):
    room = x.untyped_storage().nbytes() // x.itemsize
    rows, columns = 1 + n % 5, 1 + n // 5 % 3
    return x.as_strided((2, 2), (rows, columns), n % max(room - rows - columns, 1))


def _overlaps_itself(x):
    if x.numel() == 0:
        return False
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() < x.numel()


def _like(x, y):
    """Values of `y` in the shape and dtype of `x`, in a storage of their own."""
    values = y.flatten().to(torch.int64) % 7
    return values.repeat(x.numel())[: x.numel()].view(x.shape).to(x.dtype)


def _rebound(x, y, n):
    x.data = y.data


def _bits(x, n):
    return x if x.is_floating_point() else x.view(INTEGERS[n % 4])


# Each takes two tensors and a number, and may give a new tensor.
MAKES = {
    "slice": lambda x, y, n: _sliced(x, n),
    "select": lambda x, y, n: x.select(_dim(x, n), n // 3 % max(x.shape[_dim(x, n)], 1)),
    "transpose": lambda x, y, n: x.transpose(_dim(x, n), -1),
    "flatten": lambda x, y, n: x.view(-1),
    "fold": lambda x, y, n: x.view(2, -1),
    "diagonal": lambda x, y, n: x.diagonal(n % 3 - 1),
    "expand": lambda x, y, n: x.expand(2, *x.shape),
    "unfold": lambda x, y, n: x.unfold(_dim(x, n), 2, 1 + n % 2),
    "as_strided": lambda x, y, n: _strided(x, n),
    "bits": lambda x, y, n: _bits(x, n),
    "detach": lambda x, y, n: x.detach(),
    "clone": lambda x, y, n: x.clone(),
    "deepcopy": lambda x, y, n: copy.deepcopy(x),
    "convert": lambda x, y, n: (x.long() % 100).to(DTYPES[n % len(DTYPES)]),
    "compute": lambda x, y, n: x + n % 3,
    "round trip": lambda x, y, n: x.cpu().to(x.device, copy=True),
    "rebind": _rebound,
    "transpose_": lambda x, y, n: x.transpose_(_dim(x, n), -1),
}
WRITES = {
    "add_": lambda x, y, n: x.add_(n % 3),
    "fill_": lambda x, y, n: x.fill_(n % 9),
    "copy_": lambda x, y, n: x.copy_(_like(x, y)),
    "share": lambda x, y, n: x.copy_(y.clone()) if x.dtype == y.dtype else None,
    "upload": lambda x, y, n: x.copy_(torch.arange(x.numel()).view(x.shape)),
    "out": lambda x, y, n: torch.add(_like(x, y), 1, out=x),
    "masked": lambda x, y, n: x.masked_fill_(x > n % 9, 1),
    "foreach": lambda x, y, n: torch._foreach_add_([x, x], 1),
}
EVENTS = ["cut", "cut", "read", "hold", "drop", "switch"]

_number = st.integers(0, 209)
_action = st.one_of(*(st.sampled_from(list(names)) for names in (MAKES, WRITES, EVENTS)))
_steps = st.lists(st.tuples(_action, _number, _number, _number), min_size=15, max_size=30)
_starts = st.lists(
    st.tuples(st.sampled_from(SHAPES), st.sampled_from(DTYPES)), min_size=1, max_size=2
)


def _assert_same(actual, expected):
    assert actual.storage_offset() == expected.storage_offset()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@seed(int(os.environ.get("RANDOM_PROGRAMS_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("RANDOM_PROGRAMS", "40")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(_starts, _steps, st.sampled_from(MODES))
def test_random_programs_match_the_cpu(starts, steps, first_way):
    # A second time, since only a call that has run before can be recorded for the interpreter.
    for _ in range(2):
        with contextlib.ExitStack() as ways:
            ways.enter_context(running(first_way))
            _play(starts, steps, ways)


def _play(starts, steps, ways):
    tensors = [torch.arange(torch.Size(shape).numel()).view(shape).to(d) for shape, d in starts]
    pairs = [(tensor, tensor.to(XLA)) for tensor in tensors]
    held = []
    for action, first, second, n in steps:
        (x, xla_x), (y, xla_y) = pairs[-1 - first % len(pairs)], pairs[second % len(pairs)]
        if action == "cut":
            xla.sync()
        elif action == "switch":
            ways.close()
            ways.enter_context(running(MODES[n % len(MODES)]))
        elif action == "read":
            _assert_same(xla_x, x)
        elif action == "hold":
            held.append((xla_x.cpu(), x.clone()))
        elif action == "drop":
            if len(pairs) > 1:
                del pairs[second % len(pairs)]
        elif action in MAKES or not _overlaps_itself(x):
            step = (MAKES | WRITES)[action]
            try:
                made = step(x, y, n)
            except (RuntimeError, IndexError):
                continue  # The step makes no sense for this shape.
            xla_made = step(xla_x, xla_y, n)
            if action in MAKES and made is not None and made is not x and made.numel() <= 200:
                pairs.append((made, xla_made))
    for expected, actual in pairs:
        _assert_same(actual, expected)
    for actual, expected in held:
        assert torch.equal(actual, expected)
