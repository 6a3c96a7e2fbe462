"""Lightning's Trainer and Fabric on the xla device, against the same runs on the CPU."""

import importlib
import pickle
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning_runs import QUIET, Classifier, Steps, loader, network
from support import XLA, assert_close, samples

from torch_xlaplugin import amp
from torch_xlaplugin._internal import tpu
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.lightning import FabricXLAStrategy, XLAAccelerator, XLAStrategy

PRECISIONS = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def fit(folder, epochs, checkpoint=None, **options):
    model = Classifier()
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, **QUIET, **options)
    trainer.fit(model, loader(), loader(20), ckpt_path=checkpoint)
    return trainer, model


def test_trainer_fits_validates_and_predicts_as_on_the_cpu(tmp_path):
    def run(**options):
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        trainer, model = fit(tmp_path, 3, **options)
        logged = dict(trainer.callback_metrics)
        return model.state_dict(), logged, trainer.predict(model, loader(20))

    assert_close(run(strategy=XLAStrategy()), run(accelerator="cpu"))
    assert samples("ExecuteTime") > 15
    assert metrics.executed_fallback_ops() == []


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS.items())
@pytest.mark.sampled(1)
def test_a_resumed_trainer_matches_an_unbroken_one(tmp_path, precision, dtype):
    def run(name, epochs, checkpoint=None):
        return fit(tmp_path / name, epochs, checkpoint, strategy=XLAStrategy(), precision=precision)

    unbroken, model = run("unbroken", 4)
    assert model.seen == {("xla", dtype)}
    assert unbroken.callback_metrics["val_loss"] < 0.4
    compiles = samples("CompileTime")
    path = run("first", 2)[0].checkpoint_callback.best_model_path
    resumed, continued = run("second", 4, path)
    assert_close(continued.state_dict(), model.state_dict())
    assert resumed.precision_plugin.state_dict() == unbroken.precision_plugin.state_dict()
    assert samples("CompileTime") - compiles <= 2
    assert Classifier.load_from_checkpoint(path).device.type == "cpu"


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS.items())
@pytest.mark.sampled(1)
def test_fabric_trains_saves_and_resumes(tmp_path, precision, dtype):
    def run(epochs, load=None, **options):
        fabric = lightning.Fabric(**options)
        model, seen = network(), set()
        model.register_forward_hook(lambda _, __, out: seen.add((out.device.type, out.dtype)))
        model, optimizer = fabric.setup(model, amp.syncfree.AdamW(model.parameters(), lr=0.02))
        state = {"model": model, "optimizer": optimizer}
        if load:
            fabric.load(load, state)
        for x, y in [*fabric.setup_dataloaders(loader())] * epochs:
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(model(x), y))
            fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
            optimizer.step()
        assert samples("TransferFromDeviceTime") == 0
        fabric.save(tmp_path / f"{epochs}.ckpt", state)
        with torch.no_grad():
            loss = F.cross_entropy(model(x), y).item()
        metrics.clear_all()
        return loss, seen

    expected, _ = run(4, accelerator="cpu")
    loss, seen = run(4, strategy=FabricXLAStrategy(), precision=precision)
    assert seen == {("xla", dtype)}
    assert loss == pytest.approx(expected, rel=1e-5 if dtype == torch.float32 else 0.03)
    run(3, strategy=FabricXLAStrategy(), precision=precision)
    resumed, _ = run(1, tmp_path / "3.ckpt", strategy=FabricXLAStrategy(), precision=precision)
    assert resumed == pytest.approx(loss, rel=1e-6)


def test_the_distribution_pytorch_lightning_has_its_own_classes():
    pl = importlib.import_module("pytorch_lightning")
    ours = importlib.import_module("torch_xlaplugin.pytorch_lightning")
    model = type("Classifier", (Steps, pl.LightningModule), {})()
    options = {"precision": "bf16-mixed", "enable_checkpointing": False, **QUIET}
    pl.Trainer(strategy=ours.XLAStrategy(), max_steps=2, **options).fit(model, loader())
    assert model.seen == {("xla", torch.bfloat16)}


def test_a_trainer_pickles_and_reports_memory():
    strategy = pickle.loads(
        pickle.dumps(lightning.Trainer(strategy=XLAStrategy(), **QUIET))
    ).strategy
    assert strategy.root_device == XLA
    assert strategy.accelerator.get_device_stats(XLA)["bytes_limit"] > 0


def test_the_accelerator_needs_no_strategy_on_one_device(tmp_path):
    _, model = fit(tmp_path, 1, accelerator=XLAAccelerator(), precision="bf16-mixed")
    assert model.seen == {("xla", torch.bfloat16)}
    assert lightning.Fabric(accelerator=XLAAccelerator()).device == XLA


def test_more_devices_than_one_are_refused():
    with pytest.raises(ValueError, match="devices=2, but this strategy has 1 to use"):
        lightning.Trainer(strategy=XLAStrategy(), devices=2, **QUIET)


def test_lightning_is_not_told_of_a_tpu():
    assert not lightning.pytorch.accelerators.XLAAccelerator.is_available()
    assert lightning.fabric.utilities.throughput.get_available_flops(XLA, torch.float32) is None


def test_where_there_is_a_tpu_lightnings_own_classes_work(tmp_path, monkeypatch):
    theirs = lightning.fabric.accelerators.XLAAccelerator
    monkeypatch.setattr(tpu, "num_available_devices", lambda: 1)
    for name in ("auto_device_count", "is_available"):
        monkeypatch.setattr(theirs, name, staticmethod(getattr(theirs, name).__wrapped__))
    trainer, model = fit(tmp_path, 1)
    assert model.seen == {("xla", torch.float32)}
    assert trainer.accelerator.get_device_stats(XLA)["avg. free memory (MB)"] > 0
    assert_close(model.state_dict(), fit(tmp_path / "cpu", 1, accelerator="cpu")[1].state_dict())


@pytest.mark.sweep
def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lightning_digits.py", "--epochs", "2"])
    example = Path(__file__).parents[2] / "examples" / "lightning_digits.py"
    runpy.run_path(str(example))["main"]()
    assert float(capsys.readouterr().out.splitlines()[-1].partition("%")[0]) > 88
