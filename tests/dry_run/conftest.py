"""XLA's CUDA compiler, with no device. Nothing in this folder runs on a GPU."""

import collections

import pytest

import torch_xlaplugin as xla
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._dry_run.rehearsal import Rehearsal
from torch_xlaplugin._executor import compiler, programs


@pytest.fixture
def compile_for(monkeypatch, tmp_path_factory):
    """Gives the report of the one program that `step()` records. Its results are zeros."""

    def compile_step(gpu, step):
        xla.sync(wait=True)
        rehearsal = Rehearsal(gpu, False, str(tmp_path_factory.mktemp("reports")))
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "builder", rehearsal._build)
            patch.setattr(programs, "_programs", collections.OrderedDict())
            _C.fuse_attention_dropout(True)
            try:
                _held = step()
            finally:
                _C.fuse_attention_dropout(False)
                xla.sync(wait=True)
        (report,) = rehearsal.reports()
        return report

    return compile_step
