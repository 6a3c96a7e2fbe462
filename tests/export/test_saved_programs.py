import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from exporting import converted
from support import assert_close
from torch import nn

import torch_xlaplugin
import torch_xlaplugin_loader as loader
from torch_xlaplugin.stablehlo import FormatError, StableHLOExportOptions, StableHLOGraphModule
from torch_xlaplugin_loader import _bytecode

# `Sample` as the first release saved it. Every later release has to run it: never save it again.
VERSION_1 = Path(__file__).parent / "version_1"
FILE = "stablehlo.zip"


class Sample(nn.Module):
    """Uses each part of the format."""

    def __init__(self):
        super().__init__()
        self.table = self.tied = nn.Parameter(torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16))
        self.calls = nn.Buffer(torch.tensor(2**40))
        self.offset = torch.tensor([0.5, 2**-40], dtype=torch.float64)

    def forward(self, ids, scale, *, totals):
        rows = nn.functional.embedding(ids, self.table) * scale + self.tied[0]
        totals[0].add_(self.offset)
        return {"rows": rows.max(0), "rest": (self.calls.add_(1) + 0, [torch.rand(2), None])}


def arguments(ids=(1, 0), array=np.array):
    return (array(ids), 2.0), {"totals": [array(np.ones(2))]}


def call(model, ids=(1, 0), array=np.array):
    args, kwargs = arguments(ids, array)
    return model(*args, **kwargs), kwargs["totals"][0]


def assert_is_sample(model, array):
    noise = set()
    for calls in (1, 2):
        result, total = call(model, array=array)
        (values, indices), (count, (random, nothing)) = result["rows"], result["rest"]
        assert (values.tolist(), result["rows"].indices is indices) == ([7, 10], True)
        assert "bfloat16" in str(values.dtype) and indices.tolist() == [0, 0]
        assert (count.item(), nothing, total.tolist()) == (2**40 + calls, None, [1.5, 1 + 2**-40])
        noise.update(random.tolist())
    assert len(noise) == 4 and all(0 <= number < 1 for number in noise)


@pytest.fixture(scope="module")
def program():
    args, kwargs = arguments(array=torch.tensor)
    return converted(Sample(), *args, **kwargs)


def rewritten(folder, change):
    """The file of version 1, after `change(manifest, members)`."""
    with zipfile.ZipFile(VERSION_1 / FILE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile(folder / FILE, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return folder


def test_version_1_still_runs():
    assert_is_sample(StableHLOGraphModule.load(VERSION_1), torch.tensor)
    assert_is_sample(loader.load(VERSION_1 / FILE), np.array)
    assert not jax.config.jax_enable_x64


def test_a_new_file_has_the_documented_members(program, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    program.save("~/new folder/é 1")
    folder = tmp_path / "new folder" / "é 1"
    assert_is_sample(loader.load("~/new folder/é 1/"), np.array)
    assert os.listdir(folder) == [FILE]
    with zipfile.ZipFile(folder / FILE) as new, zipfile.ZipFile(VERSION_1 / FILE) as old:
        assert new.namelist() == old.namelist()
        assert new.read("forward.mlir").decode() == program.get_stablehlo_text()
        assert (
            json.loads(new.read("manifest.json")).keys()
            == json.loads(old.read("manifest.json")).keys()
        )
    StableHLOGraphModule.load(folder).save(tmp_path)
    assert (tmp_path / FILE).read_bytes() == (folder / FILE).read_bytes()


def test_weights_may_be_left_out_and_given_to_load(program, tmp_path):
    options = StableHLOExportOptions(save_weights=False, include_human_readable_text=False)
    program.save(tmp_path, options)
    with zipfile.ZipFile(tmp_path / FILE) as archive:
        assert archive.namelist() == ["weights/2", "forward.mlirbc", "manifest.json"]
    weights = Sample().state_dict()
    assert_is_sample(StableHLOGraphModule.load(tmp_path, weights), torch.tensor)
    arrays = {"tied": np.array([[1, 2], [3, 4]], jnp.bfloat16), "calls": np.int64(2**40)}
    assert_is_sample(loader.load(tmp_path, arrays), np.array)
    with pytest.raises(ValueError, match="save_weights=False, and lacks 2 of its weights"):
        loader.load(tmp_path)
    with pytest.raises(ValueError, match=r"no weights named \['typo'\]"):
        StableHLOGraphModule.load(tmp_path, weights | {"typo": torch.ones(1)})
    with pytest.raises(TypeError, match="the weight 'calls' in int64, but got float32"):
        StableHLOGraphModule.load(tmp_path, weights | {"calls": torch.tensor(1.0)})


def test_the_shortcuts_save_too(tmp_path):
    model, x = nn.Linear(2, 1), torch.randn(2)
    torch.export.save(torch.export.export(model, (x,)), buffer := io.BytesIO())
    options = StableHLOExportOptions(save_weights=False)
    torch_xlaplugin.save_as_stablehlo(torch.export.load(buffer), tmp_path, options)
    with pytest.raises(ValueError, match="save_weights=False"):
        StableHLOGraphModule.load(tmp_path)
    assert_close(StableHLOGraphModule.load(tmp_path, model.state_dict())(x), model(x))


def test_the_loader_checks_calls_and_survives_them():
    model = loader.load(VERSION_1, seed=1)
    noise = call(loader.load(VERSION_1, seed=1))[0]["rest"][1][0]
    assert call(model)[0]["rest"][1][0].tolist() == noise.tolist()
    with pytest.raises(IndexError, match=r"^aten::embedding got an index outside \[0, 2\)"):
        call(model, (0, 2))
    with pytest.raises(ValueError, match=r"args\[0\] in the shape \[2\], but got \[3\]"):
        call(model, (0, 0, 0))
    with pytest.raises(TypeError, match=r"args\[0\] in int64, but got int32"):
        call(model, np.zeros(2, np.int32))
    with pytest.raises(TypeError, match=r"NumPy or JAX array as args\[0\], but got list"):
        call(model, array=list)
    with jax.enable_x64(True), pytest.raises(TypeError, match="a writable NumPy array"):
        call(model, array=jnp.array)
    assert call(model)[0]["rest"][0] == 2**40 + 2


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_program(program, tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    shutil.copy(VERSION_1 / FILE, tmp_path)
    monkeypatch.setattr(_bytecode, "to_text", fail)
    with pytest.raises(type(error)):
        program.save(tmp_path)
    assert os.listdir(tmp_path) == [FILE]
    assert (tmp_path / FILE).read_bytes() == (VERSION_1 / FILE).read_bytes()


def test_wrong_paths(program, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="notes is a file"):
        program.save(tmp_path / "notes")
    with pytest.raises(ValueError, match="is a URL"):
        program.save("gs://bucket/model")
    with pytest.raises(FileNotFoundError, match=FILE):
        StableHLOGraphModule.load(tmp_path)
    (tmp_path / "functions").mkdir()
    with pytest.raises(FormatError, match="torch_xla's format"):
        StableHLOGraphModule.load(tmp_path)


def test_a_cut_or_changed_file_is_refused(tmp_path):
    whole, path = (VERSION_1 / FILE).read_bytes(), tmp_path / FILE
    damaged = [whole[:length] for length in (0, 3, len(whole) // 2, len(whole) - 1)]
    with zipfile.ZipFile(VERSION_1 / FILE) as archive:
        for name in set(archive.namelist()) - {"forward.mlir"}:
            at = whole.index(archive.read(name), archive.getinfo(name).header_offset + 30)
            damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(FormatError, match="is damaged, cut short"):
            loader.load(path)


def test_a_foreign_file_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    with pytest.raises(FormatError, match="not a program that torch_xlaplugin saved"):
        StableHLOGraphModule.load(tmp_path / "model.pt")


def _with_lapack(manifest, members):
    lowered = jax.jit(jnp.linalg.cholesky).trace(np.eye(2)).lower(lowering_platforms=("cpu",))
    members["forward.mlirbc"] = _bytecode.from_text(lowered.as_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=3), "version 3, and .* up to version 2. Up"),
        (lambda manifest, _: manifest.update(format="other"), "not a program that"),
        (lambda manifest, _: manifest.update(random=False), "does not describe its program"),
        (lambda manifest, _: manifest.update(result={"kind": "array", "index": 9}), "is damaged"),
        (lambda manifest, _: manifest["weights"][0].update(dtype="object"), "is damaged"),
        (lambda _, members: members.pop("weights/0"), "is damaged.*weights/0"),
        (lambda _, members: members.update({"weights/0": b"\0\0"}), "is damaged"),
        (lambda _, members: members.update({"forward.mlirbc": b"ML\xefR"}), "is damaged"),
        (_with_lapack, "not pure StableHLO: it calls lapack_"),
    ],
)
def test_an_archive_with_wrong_contents_is_refused(tmp_path, change, message):
    with pytest.raises(FormatError, match=message):
        loader.load(rewritten(tmp_path, change))
