import runpy
from pathlib import Path

import torch
from support import XLA, samples

import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.amp import GradScaler, syncfree
from torch_xlaplugin.debug import metrics

EXAMPLE = Path(__file__).parents[2] / "examples" / "mnist_amp.py"


def test_fifty_steps_are_fifty_runs_of_two_programs_at_most():
    example = runpy.run_path(str(EXAMPLE))
    images, labels = example["digits"]()
    model = example["network"]().to(XLA)
    optimizer, scaler = syncfree.SGD(model.parameters(), lr=0.02, momentum=0.9), GradScaler()
    losses = [
        example["train_step"](
            model, optimizer, scaler, images[batch].to(XLA), labels[batch].to(XLA)
        )
        for batch in torch.arange(50 * example["BATCH"]).view(50, -1)
    ]
    xm.wait_device_ops()
    assert samples("CompileTime") <= 2
    assert samples("ExecuteTime") == 50
    assert samples("TransferFromDeviceTime") == 0
    assert metrics.executed_fallback_ops() == []
    assert sum(loss.item() for loss in losses[-10:]) < sum(loss.item() for loss in losses[:10]) / 2
