"""Each step of two_ranks.py sees all 16 rows, so it must equal a step on them in one process."""

import os
import subprocess
import sys
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning_runs import QUIET, Classifier, loader, network
from support import assert_close


def test_lightning_and_trainer_match_one_process_with_the_whole_batch(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path]
    environment = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, default_root_dir=tmp_path, **QUIET)
    trainer.fit(model := Classifier(), loader(16, batch_size=16))
    for strategy in "xla", "ddp_fork":
        assert_close(torch.load(tmp_path / f"{strategy}.pt"), model.state_dict())

    x, y = loader(16).dataset.tensors
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), model(x[:13]))
