import pytest
import torch
from support import XLA, assert_close, every_mode

from torch_xlaplugin import library
from torch_xlaplugin.debug import metrics

pytestmark = every_mode

WAYS_ROUND = "scaled_dot_product_attention.*Pallas.*register_lowering"


@torch.library.custom_op("fallback_test::cube", mutates_args=(), device_types="cpu")
def cube(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("cube dislikes NaN")
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_autograd(
    lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("fallback_test::gather", mutates_args=("total",), device_types="cpu")
def gather(
    total: torch.Tensor, terms: list[torch.Tensor], extra: torch.Tensor | None
) -> list[torch.Tensor]:
    total += sum(terms)
    return [term.neg() for term in terms]


@torch.library.custom_op("fallback_test::elsewhere", mutates_args=(), device_types="cuda")
def elsewhere(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_a_cpu_kernel_runs_with_gradients_and_is_counted():
    x = torch.tensor([1.0, 2.0], device=XLA, requires_grad=True)
    y = cube(x + 1)
    y.sum().backward()
    assert (y.device, y.tolist(), x.grad.tolist()) == (XLA, [8, 27], [12, 27])
    assert metrics.executed_fallback_ops() == ["fallback_test::cube"]
    assert metrics.counter_value("fallback_test::cube") == 1


def test_a_write_reaches_the_base_of_a_view_and_nothing_else():
    def program(device):
        base = torch.arange(6.0).view(3, 2).to(device)
        before = base.clone()
        return (
            gather(base[:, 1], [before[:, 0], before[:, 1]], None),
            base,
            before,
            base._version > 0,
        )

    assert_close(program(XLA), program("cpu"))


def test_the_kernels_error_reaches_the_caller():
    with pytest.raises(ValueError, match="cube dislikes NaN"):
        cube(torch.tensor([torch.nan], device=XLA))


def test_an_operator_with_no_cpu_kernel_is_named():
    with pytest.raises(NotImplementedError, match=f"::elsewhere has only a CUDA.*{WAYS_ROUND}"):
        elsewhere(torch.ones(1, device=XLA))


@torch.library.custom_op("lowered_test::scaled", mutates_args=("count",))
def scaled(x: torch.Tensor, count: torch.Tensor, *, seed: float) -> torch.Tensor:
    raise AssertionError("It has a lowering")


@library.register_lowering(scaled)
def _(x, count, *, seed):
    if x.ndim != 1:
        raise ValueError("scaled takes a vector")
    return x * seed, count + 1


@torch.library.custom_op("lowered_test::square", mutates_args=(), device_types="cuda")
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, grad: grad * 2 * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
library.register_lowering(torch.ops.lowered_test.square)(lambda x: x * x)


def test_a_lowering_does_the_work_with_gradients_and_writes():
    x, count = torch.tensor([1.0, 2.0], device=XLA, requires_grad=True), torch.zeros(1, device=XLA)
    square(x).sum().backward()
    y = scaled(x.detach(), count, seed=3.0)
    assert (y.tolist(), x.grad.tolist(), count.tolist()) == ([3, 6], [2, 4], [1])
    assert metrics.executed_fallback_ops() == []


def test_a_lowerings_error_reaches_the_caller():
    with pytest.raises(ValueError, match="scaled takes a vector"):
        scaled(torch.ones(1, 1, device=XLA), torch.zeros(1, device=XLA), seed=1.0)


@pytest.mark.parametrize(
    ("operator", "message"),
    [(square, "already has"), (torch.ops.aten.sin.default, "built in"), (abs, "Expected a")],
)
def test_what_takes_no_lowering(operator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        library.register_lowering(operator)
