"""torch's own `cond`, `while_loop` and `scan`."""

import pytest
import torch
from support import XLA, assert_like_eager, samples
from torch._higher_order_ops import scan, while_loop


@pytest.fixture(autouse=True)
def _no_traces():
    torch.compiler.reset()


def test_both_branches_and_their_gradients_are_one_program():
    def program(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x * w[0], (x,))
        return y, torch.autograd.grad(y.sum(), (x, w))

    w = torch.randn(3, 3)
    for sign in 1, -1:
        assert_like_eager(
            lambda *both: program(*(t.requires_grad_() for t in both)), sign * torch.rand(3), w
        )
    assert (samples("CompileTime"), samples("ExecuteTime")) == (1, 2)


def test_a_loop_of_any_length_is_one_run_of_one_program():
    def halve(n, x):
        return while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), (n, x))

    for start in 0.1, 900.0:
        assert_like_eager(halve, torch.tensor(0), torch.full((3,), start))
    assert (samples("CompileTime"), samples("ExecuteTime")) == (1, 2)


def test_a_loop_that_needs_a_gradient_runs_in_python():
    def program(x):
        (y,) = while_loop(lambda x: x.sum() < 50, lambda x: (x * x + 1,), (x.requires_grad_(),))
        return y, torch.autograd.grad(y.sum(), x)

    assert_like_eager(program, torch.rand(2))


def test_a_bad_index_ends_a_loop():
    table, start = torch.tensor([1, 2, 7]).to(XLA), torch.zeros(1, dtype=torch.long).to(XLA)
    (end,) = while_loop(lambda i: i.sum() >= 0, lambda i: (table[i],), (start,))
    with pytest.raises(IndexError, match=r"^aten::index got an index outside"):
        end.cpu()


def test_scan_with_gradients():
    def program(h, xs, w):
        def turn(h, x):
            h = (h @ w + x).tanh()
            return h, h * 2

        leaves = [t.requires_grad_() for t in (h, xs, w)]
        last, ys = scan(turn, h, xs)
        return last, ys, torch.autograd.grad(last.sum() + ys.square().sum(), leaves)

    assert_like_eager(program, *(torch.randn(s).double() for s in (3, (7, 3), (3, 3))))
    assert samples("TensorsGraphSize") == 1
