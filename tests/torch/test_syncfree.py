import copy

import pytest
import torch
from support import XLA, assert_close, samples

import torch_xlaplugin as xla
from torch_xlaplugin.amp import syncfree
from torch_xlaplugin.debug import metrics

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.9, "lr": torch.tensor(0.1), "weight_decay": torch.tensor(0.2)}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
    ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.5, 0.5), "foreach": False}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True}),
    ("AdamW", {"weight_decay": 0.3}),
    ("AdamW", {"lr": torch.tensor(0.1), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
]
IDS = [f"{name}({','.join(options)})" for name, options in CASES]
GRADS = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(0))


def build(module, name, options, device, dtype=torch.float32):
    """Two groups, and a parameter that never gets a gradient."""
    first, second, unused = (torch.ones(4, dtype=dtype).to(device) for _ in range(3))
    groups = [{"params": [first, unused]}, {"params": [second], "lr": 0.3}]
    return getattr(module, name)(groups, **{"lr": 0.1} | options)


def weights(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


def step(optimizer, grads, **arguments):
    for weight, grad in zip(weights(optimizer), grads, strict=True):
        weight.grad = grad.to(weight)
    optimizer.step(**arguments)
    xla.sync()


def flag(value):
    return torch.tensor(float(value)).to(XLA)


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_it_equals_torch_optim_on_the_steps_that_are_not_skipped(name, options):
    ours, reference = build(syncfree, name, options, XLA), build(torch.optim, name, options, "cpu")
    for grads, overflow in zip(GRADS, (1, 0, 0, 2, 0), strict=True):
        step(ours, grads * torch.inf if overflow else grads, found_inf=flag(overflow))
        if not overflow:
            step(reference, grads)
    assert samples("TransferFromDeviceTime") == 0
    assert metrics.executed_fallback_ops() == []
    assert_close(weights(ours), weights(reference))
    assert_close(ours.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.parametrize(("name", "options"), [CASES[2], CASES[5], CASES[7]])
def test_state_dicts_load_in_both_directions(name, options):
    reference = build(torch.optim, name, options, "cpu")
    optimizer = build(syncfree, name, options, XLA)
    step(optimizer, GRADS[0], found_inf=flag(1))
    turns = [(torch.optim, "cpu"), (syncfree, XLA), (torch.optim, XLA), (syncfree, "cpu")]
    for grads, (module, device) in zip(GRADS, turns, strict=False):
        previous, optimizer = optimizer, build(module, name, {}, device)
        optimizer.load_state_dict(copy.deepcopy(previous.state_dict()))
        for new, old in zip(weights(optimizer), weights(previous), strict=True):
            new.copy_(old)
        step(optimizer, grads)
        step(reference, grads)
        assert_close(weights(optimizer), weights(reference))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4]])
def test_other_dtypes(name, options, dtype):
    ours = build(syncfree, name, options, XLA, dtype)
    # The CPU rounds `alpha` to bfloat16, which no accelerator does.
    reference = build(torch.optim, name, options, XLA if dtype == torch.bfloat16 else "cpu", dtype)
    for grads in GRADS[:2] * (1 + 2j if dtype.is_complex else 1):
        step(ours, grads, found_inf=flag(0))
        step(reference, grads)
    assert_close(weights(ours), weights(reference))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_capturable_with_a_rate_on_the_device_reads_nothing(name):
    ours = build(syncfree, name, {"capturable": True, "lr": flag(0.1)}, XLA)
    reference = build(torch.optim, name, {}, "cpu")
    metrics.clear_all()
    for optimizer in (ours, reference):
        step(optimizer, GRADS[0])
    assert samples("TransferFromDeviceTime") == 0
    assert_close(weights(ours), weights(reference))


@pytest.mark.parametrize(("name", "options"), [CASES[2], CASES[4], CASES[7]])
def test_a_differentiable_step_has_torchs_gradients(name, options):
    def run(module, device, **arguments):
        start, grad = (x.to(device, copy=True).requires_grad_() for x in GRADS[0])
        weight = start.clone()
        optimizer = getattr(module, name)([weight], lr=0.1, differentiable=True, **options)
        if name == "SGD":
            # torch detaches a momentum buffer that it makes itself.
            optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight)
        for _ in range(2):
            weight.grad = grad * weight.clone()
            optimizer.step(**arguments)
        return weight, torch.autograd.grad(weight.square().sum(), (start, grad))

    assert_close(run(syncfree, XLA, found_inf=flag(0)), run(torch.optim, "cpu"))


@pytest.mark.parametrize("name", syncfree.__all__)
def test_closures_hooks_and_bad_flags(name):
    weight = torch.ones(2, device=XLA, requires_grad=True)
    optimizer, calls = getattr(syncfree, name)([weight]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    with torch.no_grad():
        assert optimizer.step(lambda: weight.sum().backward() or 7, flag(torch.nan)) == 7
    with pytest.raises(ValueError, match="one element"):
        optimizer.step(found_inf=weight)
    with pytest.raises(TypeError, match="must be a tensor"):
        optimizer.step(found_inf=True)
    assert (calls, weight.tolist()) == (["hook"], [1, 1])
    assert isinstance(optimizer, getattr(torch.optim, name))


@pytest.mark.parametrize("name", syncfree.__all__)
def test_a_schedule_stops_compiling(name):
    optimizer = build(syncfree, name, {}, XLA)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: max(1 - i / 6, 0))
    compiles = []
    for i in range(8):
        step(optimizer, GRADS[0], found_inf=flag(i % 2))
        schedule.step()
        compiles.append(samples("CompileTime"))
    assert compiles[-1] == compiles[2]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (syncfree.AdamW, torch.optim.AdamW, {}),
        (syncfree.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.AdamW, torch.optim.AdamW, {"fused": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:The xla device has recompiled")
def test_counts_stay_apart_as_parameters_come_and_go(ours, theirs, options):
    """They share one storage on the device, also through a copy and a checkpoint."""
    starts = torch.randn(4, 3)
    pairs = [
        kind([start.to(device, copy=True).requires_grad_() for start in starts], lr=0.1, **options)
        for kind, device in ((ours, XLA), (theirs, "cpu"))
    ]
    for turn, stepped in enumerate([(0, 1, 2), (0, 2), (1,), (0, 1, 2), (2, 3), (0, 1, 2, 3)] * 2):
        grads = torch.randn(4, 3)
        for optimizer in pairs:
            for index, param in enumerate(optimizer.param_groups[0]["params"]):
                param.grad = grads[index].to(param.device) if index in stepped else None
            optimizer.step()
        if turn == 2:
            pairs[0] = copy.deepcopy(pairs[0])
        if turn == 7:
            pairs[0].load_state_dict(pairs[0].state_dict())
    assert_close(*(optimizer.param_groups[0]["params"] for optimizer in pairs))
    assert_close(*(optimizer.state_dict()["state"] for optimizer in pairs))


@pytest.mark.parametrize("kind", [syncfree.SGD, syncfree.Adam, torch.optim.Adam])
def test_parameters_that_share_memory_each_get_their_update(kind):
    flat = torch.zeros(6).to("xla")
    params = [torch.nn.Parameter(part) for part in (flat[:2], flat[2:], flat[4:])]
    for param in params:
        param.grad = torch.ones_like(param)
    kind(params, lr=1).step()
    assert flat.round().tolist() == [-1, -1, -1, -1, -2, -2]


@pytest.mark.parametrize("name", syncfree.__all__)
def test_a_compiled_step_skips_and_updates(name):
    ours, theirs = (torch.ones(3, device=device, requires_grad=True) for device in (XLA, "cpu"))
    compiled = torch.compile(getattr(syncfree, name)([ours], lr=0.1).step)
    reference = getattr(torch.optim, name)([theirs], lr=0.1)
    ours.grad, theirs.grad = torch.ones_like(ours), torch.ones_like(theirs)
    for skips in 0, 1, 0:
        compiled(found_inf=flag(skips))
        if not skips:
            reference.step()
        assert_close(ours, theirs)
