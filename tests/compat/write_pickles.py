"""Run with a release, this writes that release's file in pickles/: `write_pickles.py PATH`."""

import pickle
import sys
from pathlib import Path

import torch

import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.amp import GradScaler, syncfree
from torch_xlaplugin.distributed import spmd


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.tensor([1.0, -2.0, 0.5]).to(weight.device)
    optimizer.step()
    return weight


def stepped(optimizers, device):
    """One of each kind from the module `optimizers`, after a step."""
    made = [
        getattr(optimizers, name)([torch.ones(3).to(device).requires_grad_()], lr=0.1, **options)
        for name, options in {"Adam": {}, "AdamW": {}, "SGD": {"momentum": 0.9}}.items()
    ]
    for optimizer in made:
        step(optimizer)
    return made


if __name__ == "__main__":
    mesh = spmd.Mesh([0], (1, 1), ("data", "model"))
    others = mesh, spmd.ShardingSpec(mesh, ("data", None)), GradScaler(8.0), xm.RateTracker()
    Path(sys.argv[1]).write_bytes(pickle.dumps((stepped(syncfree, "xla"), *others)))
