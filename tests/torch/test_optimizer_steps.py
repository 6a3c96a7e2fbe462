import functools

import pytest
import torch
from support import XLA, assert_close, assert_like_eager, latest_program, samples, twins

import torch_xlaplugin
from torch_xlaplugin.debug import metrics


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.AdamW(params, amsgrad=True),
        lambda params: torch.optim.Adam(params, weight_decay=0.1, maximize=True),
        lambda params: torch.optim.Adam(params, fused=True),
        lambda params: torch.optim.SGD(params, momentum=0.9, nesterov=True),
    ],
    ids=["AdamW", "Adam", "fused Adam", "SGD"],
)
def test_the_first_step_of_training_needs_no_program_of_its_own(make):
    def train(net, x):
        optimizer = make(net.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()
            torch_xlaplugin.sync()
        return net.state_dict(), optimizer.state_dict()["state"]

    reference, net = twins(torch.nn.Linear(11, 13))
    x = torch.randn(2, 11)
    actual = train(net, x.to(XLA))
    assert samples("CompileTime") == 1
    assert_close(actual, train(reference, x))


@pytest.mark.parametrize("fused", [None, True])
def test_a_schedule_costs_adam_no_compile(fused):
    def train(net, x):
        optimizer = torch.optim.AdamW(net.parameters(), fused=fused)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        for _ in range(3):
            net(x).sum().backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            torch_xlaplugin.sync()
        return net.state_dict()

    reference, net = twins(torch.nn.Linear(17, 3))
    x = torch.randn(2, 17)
    actual = train(net, x.to(XLA))
    assert samples("CompileTime") == 1
    assert_close(actual, train(reference, x))


def test_a_scalers_first_step_needs_no_program_of_its_own():
    net = torch.nn.Linear(19, 1).to(XLA)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    scaler = torch.amp.GradScaler("xla", init_scale=4, growth_interval=2)
    for _ in range(3):
        scaler.scale(net(torch.ones(19).to(XLA))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        torch_xlaplugin.sync()
    assert (samples("CompileTime"), scaler.get_scale()) == (1, 8)


def test_adams_default_step_is_one_node_that_autograd_sees():
    weights = [torch.ones(2, device=XLA, requires_grad=True) for _ in range(3)]
    loss = sum(weight.square().sum() for weight in weights)
    loss.backward(retain_graph=True)
    metrics.clear_all()
    torch.optim.AdamW(weights).step()
    assert metrics.counter_names() == ["xla::_fused_adamw_"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def stepped(make, weights, grads):
    """Some weights miss a step, so their counts differ from the others'."""
    weights = [weight.clone().requires_grad_() for weight in weights]
    optimizer = make(weights)
    for step in range(3):
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            weight.grad = None if step == 1 and index % 7 == 0 else grad * (step - 0.7)
        optimizer.step()
        torch_xlaplugin.sync()
    return weights, optimizer.state_dict()["state"]


@pytest.mark.cpu
@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.AdamW(params, lr=0.1, amsgrad=True),
        pytest.param(
            lambda params: torch.optim.Adam(params, lr=0.1, weight_decay=0.1, maximize=True),
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            lambda params: torch.optim.Adam(params, lr=0.1, fused=True), marks=pytest.mark.sweep
        ),
    ],
    ids=["AdamW", "Adam", "fused Adam"],
)
def test_many_small_parameters_step_together(make):
    shapes = [(), (0,), (65, 64), (64, 64), *((n, 3) for n in range(1, 20))]
    weights, grads = (
        [
            torch.randn(shape, dtype=dtype)
            for shape in shapes
            for dtype in (torch.float, torch.double)
        ]
        for _ in range(2)
    )
    assert_like_eager(functools.partial(stepped, make), weights, grads)
    # In each dtype, one for the empty parameter, one for each past 16 KB, and one for the rest.
    assert latest_program().count("call @_adam_step") == (1 + 1 + 1) + (1 + 2 + 1)


@pytest.mark.parametrize("count", [torch.tensor(4.0).double(), torch.tensor([4.0])])
def test_a_loaded_step_count_of_another_kind_advances(count):
    def step(weight):
        optimizer = torch.optim.Adam([weight.requires_grad_()], lr=0.1)
        weight.grad = torch.ones_like(weight)
        moments = {name: torch.ones_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": count.clone(), **moments}
        optimizer.step()
        return weight, optimizer.state[weight]["step"].item()

    assert_like_eager(step, torch.randn(3))
