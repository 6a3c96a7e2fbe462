import functools

import pytest
import torch
from support import XLA, assert_close, samples

import torch_xlaplugin as xla
from torch_xlaplugin.amp import GradScaler, syncfree
from torch_xlaplugin.debug import metrics

FACTORS = [1.0, torch.inf, 2.0, 3.0, torch.nan, 1.0]
SETTINGS = {"init_scale": 16.0, "growth_interval": 2}
TORCHS = functools.partial(torch.amp.GradScaler, "xla")
FUSED = functools.partial(torch.optim.SGD, fused=True)


def train(device, scaler, kind, clip=False):
    weight = torch.ones(3).to(device).requires_grad_()
    optimizer = kind([weight], lr=0.1, momentum=0.5)
    for factor in FACTORS:
        optimizer.zero_grad()
        scaler.scale((weight * torch.tensor([factor, 1, 1]).to(device)).sum()).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([weight], 2.0)
        scaler.step(optimizer)
        scaler.update()
        xla.sync()
    return weight


@pytest.mark.parametrize(
    ("make", "kind", "clip", "reads"),
    [
        (GradScaler, syncfree.SGD, False, 0),
        (GradScaler, syncfree.SGD, True, 0),
        (GradScaler, functools.partial(syncfree.SGD, fused=True), False, 0),
        (GradScaler, torch.optim.SGD, False, len(FACTORS)),
        (GradScaler, FUSED, False, 0),
        (TORCHS, torch.optim.SGD, True, len(FACTORS)),
        (TORCHS, syncfree.SGD, False, len(FACTORS)),
        (TORCHS, FUSED, False, 0),
    ],
)
def test_overflow_skips_the_step_and_moves_the_scale_as_on_the_cpu(make, kind, clip, reads):
    scaler, reference = make(**SETTINGS), torch.amp.GradScaler("cpu", **SETTINGS)
    weight = train(XLA, scaler, kind, clip)
    assert samples("TransferFromDeviceTime") == reads
    assert_close(weight, train("cpu", reference, torch.optim.SGD, clip))
    assert scaler.state_dict() == reference.state_dict()
    assert metrics.executed_fallback_ops() == []


def test_use_zero_grad_steps_with_zeros_and_reads_nothing():
    weight = train(XLA, GradScaler(use_zero_grad=True, **SETTINGS), torch.optim.SGD)
    assert samples("TransferFromDeviceTime") == 0
    expected = torch.ones(3)
    optimizer = torch.optim.SGD([expected], lr=0.1, momentum=0.5)
    for factor in FACTORS:
        expected.grad = torch.tensor([factor, 1, 1]) if factor < torch.inf else torch.zeros(3)
        optimizer.step()
    assert_close(weight, expected)


def test_a_scheduler_does_not_hide_found_inf():
    def scheduled(*arguments, **options):
        optimizer = syncfree.SGD(*arguments, **options)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return optimizer

    weight = train(XLA, GradScaler(), scheduled)
    assert samples("TransferFromDeviceTime") == 0
    assert weight.isfinite().all()


def test_a_disabled_scaler_does_nothing():
    assert train(XLA, GradScaler(enabled=False), syncfree.SGD)[0].isnan()


def test_a_state_dict_resumes_the_scale():
    scaler = GradScaler()
    scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=8.0).state_dict())
    assert scaler.scale(torch.ones((), device=XLA)).item() == 8
    scaler.update(new_scale=2.0)
    assert scaler.get_scale() == 2
