"""Trains on two ranks with Lightning's strategies, then with transformers' Trainer.

Nothing uses the device in this process, so the ranks can be forks of it.
"""

import sys
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning_runs import QUIET, Classifier, loader, network
from transformers import Trainer, TrainingArguments

import torch_xla
from torch_xlaplugin.lightning import XLAAccelerator


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        logits = self.network(x)
        return F.cross_entropy(logits, labels), logits


def with_trainer(rank, folder):
    rows = [{"x": x, "labels": y} for x, y in loader(16).dataset]
    options = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(folder, max_steps=3, max_grad_norm=0, **options)
    trainer = Trainer(WithLoss(), arguments, train_dataset=rows)  # A step takes 8 rows a rank.
    trainer.train()
    torch.save(torch.from_numpy(trainer.predict(rows[:13]).predictions), folder / f"{rank}.pt")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for strategy in "xla", "ddp_fork":
        options = {"accelerator": XLAAccelerator(), "strategy": strategy, "devices": 2}
        trainer = lightning.Trainer(max_epochs=3, default_root_dir=folder, **options, **QUIET)
        trainer.fit(model := Classifier(), loader(16))
        torch.save(model.state_dict(), folder / f"{strategy}.pt")
    torch_xla.launch(with_trainer, (folder,), start_method="fork")
