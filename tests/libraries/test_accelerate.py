"""Accelerate, which finds the device through the name torch_xla."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from support import XLA, assert_close
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_xlaplugin import amp, runtime
from torch_xlaplugin._torch import autocast
from torch_xlaplugin.debug import metrics

PRECISIONS = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
X = torch.randn(36, 6, generator=torch.Generator().manual_seed(1))  # The last batch is ragged.
Y = (X[:, 0] > X[:, 1]).long()


def parts():
    set_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return model, optimizer, DataLoader(TensorDataset(X, Y), batch_size=8)


def train(accelerator, model, optimizer, loader, epochs):
    for _ in range(epochs):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()


def cpu_logits(epochs):
    """Two batches to a step, and the one left over at the end of each epoch."""
    model, optimizer, loader = parts()
    for _ in range(epochs):
        for index, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if index in (1, 3, 4):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    return model(X)


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS.items())
@pytest.mark.sampled(1)
def test_trains_evaluates_saves_and_resumes(tmp_path, precision, dtype):
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(*parts())
    seen = set()
    model[2].register_forward_hook(lambda *call: seen.add((call[-1].device, call[-1].dtype)))

    @torch.no_grad()
    def logits():
        return torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in loader])

    train(accelerator, model, optimizer, loader, 2)
    accelerator.save_state(tmp_path)
    train(accelerator, model, optimizer, loader, 1)
    unbroken = logits()
    assert seen == {(XLA, dtype)}
    tolerances = {} if dtype == torch.float32 else {"rtol": 0, "atol": 0.03}
    assert_close(unbroken, cpu_logits(3), **tolerances)

    accelerator.load_state(tmp_path)
    train(accelerator, model, optimizer, loader, 1)
    assert_close(logits(), unbroken)
    assert metrics.executed_fallback_ops() == []


def test_the_one_process_is_the_main_one(capsys):
    Accelerator().print("heard")
    assert capsys.readouterr().out == "heard\n"


@pytest.mark.filterwarnings("error:XLA_USE_BF16")
def test_on_a_tpu_bfloat16_means_autocast(monkeypatch):
    monkeypatch.setattr(runtime, "device_type", lambda: "TPU")
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(*parts())
    seen = set()
    model[2].register_forward_hook(lambda *call: seen.add(call[-1].dtype))
    train(accelerator, model, optimizer, loader, 1)
    assert seen == {torch.bfloat16}
    assert_close(model(X.to(XLA)), cpu_logits(1), rtol=0, atol=0.03)


@pytest.fixture
def _as_on_cuda(monkeypatch):
    """What starting the CUDA platform does, undone afterwards."""
    monkeypatch.setattr(runtime, "device_type", lambda: "CUDA")
    monkeypatch.setattr(autocast, "alias", "cuda")


@pytest.mark.filterwarnings("error:.*Disabling autocast")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_cuda_its_autocast_and_scaler_reach_xla_tensors(_as_on_cuda, precision):
    accelerator = Accelerator(mixed_precision=precision)
    x = X.to(XLA)
    with accelerator.autocast():
        assert (x @ x.T).dtype == PRECISIONS[precision]
        with torch.autocast("cuda", enabled=False):
            assert (x @ x.T).dtype == torch.float32
        assert (x @ x.T).dtype == PRECISIONS[precision]
        assert (X @ X.T).dtype == torch.float32
    assert (x @ x.T).dtype == torch.float32
    assert isinstance(accelerator.scaler, amp.GradScaler) == (precision == "fp16")


def test_on_cuda_autocast_survives_errors_and_torch_compile(_as_on_cuda):
    def square(x):
        with torch.autocast("cuda"):
            return x @ x.T

    with pytest.raises(KeyError), torch.autocast("cuda"):
        raise KeyError
    assert not torch.is_autocast_enabled("xla")
    assert torch.compile(square)(X.to(XLA)).dtype == torch.float16
    assert not torch.is_autocast_enabled("xla")


def test_cpu_true_keeps_it_on_the_cpu():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(*parts())
    train(accelerator, model, optimizer, loader, 1)
    assert accelerator.device.type == "cpu"
    torch.testing.assert_close(model(X), cpu_logits(1))
