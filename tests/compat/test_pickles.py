"""Optimizers, meshes and the like that were pickled by a release."""

import pickle
from pathlib import Path

import pytest
import torch
from support import assert_close
from write_pickles import step, stepped

import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.amp import GradScaler, syncfree
from torch_xlaplugin.distributed import spmd

FOLDER = Path(__file__).with_name("pickles")


@pytest.mark.parametrize("release", ["7131317", "13a02c9"])
def test_they_load_and_training_goes_on(release):
    optimizers, mesh, spec, scaler, rates = pickle.loads(
        (FOLDER / f"{release}.pickle").read_bytes()
    )
    assert list(map(type, optimizers)) == [syncfree.Adam, syncfree.AdamW, syncfree.SGD]
    assert_close(list(map(step, optimizers)), list(map(step, stepped(torch.optim, "cpu"))))
    assert type(mesh) is spmd.Mesh and dict(mesh.shape()) == {"data": 1, "model": 1}
    assert spec.mesh is mesh and spec.can_apply(torch.ones(2, 2))
    assert type(scaler) is GradScaler and scaler.get_scale() == 8
    assert type(rates) is xm.RateTracker and rates.global_rate() == 0


@pytest.mark.parametrize(
    "kind", [syncfree.Adam, syncfree.SGD, GradScaler, spmd.Mesh, spmd.ShardingSpec, xm.RateTracker]
)
def test_new_pickles_name_only_public_modules(kind):
    pickled = pickle.dumps(kind)
    assert b"._" not in pickled and pickle.loads(pickled) is kind
