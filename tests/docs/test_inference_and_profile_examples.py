import gzip
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from support import run_python, samples

from torch_xlaplugin.debug import metrics

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(monkeypatch, name, *options):
    monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_a_compiled_resnet_matches_the_cpu_and_its_export_does_without_torch(
    monkeypatch, capsys, tmp_path
):
    folder = tmp_path / "my resnet"
    options = "--batches", 2, "--size", 32, "--width", 4, "--export", folder
    example = run_example(monkeypatch, "resnet_inference.py", *options)
    errors = re.findall(r"from the CPU (\S+)", capsys.readouterr().out)
    assert len(errors) == 2 and all(float(error) < 1e-5 for error in errors)
    assert (samples("CompileTime"), metrics.counter_value("xla::region")) == (1, 2)
    assert metrics.executed_fallback_ops() == []

    torch.manual_seed(0)
    model, images = example["resnet18"](4).eval(), 3 * torch.rand(8, 3, 32, 32)
    np.save(tmp_path / "images.npy", images)
    monkeypatch.setenv("FOLDER", str(folder))
    run_python("""
        import os, sys
        import numpy as np
        import torch_xlaplugin_loader

        os.chdir(os.path.dirname(os.environ["FOLDER"]))
        np.save("logits.npy", torch_xlaplugin_loader.load("my resnet")(np.load("images.npy")))
        assert "torch" not in sys.modules
    """)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "logits.npy")), model(images))


def test_the_profile_has_its_steps_and_scopes(monkeypatch, tmp_path):
    run_example(monkeypatch, "profile_training.py", "--steps", 2, "--logdir", tmp_path)
    (trace,) = tmp_path.glob("plugins/profile/*/*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = [event.get("name") for event in events]
    assert all(names.count(scope) >= 2 for scope in ("data", "forward", "optimizer"))
    assert any("forward" in event.get("args", {}).get("scope", "") for event in events)
