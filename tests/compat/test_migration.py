"""The table in docs/reference/torch_xla.md, and the errors for the names that are missing."""

import importlib
import importlib.util
import re
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version
from support import run_python

import torch_xla
from torch_xlaplugin._compat.missing import ADVICE

ROOT = Path(__file__).parents[2]


def listed(*statuses):
    """Each name's path within the package, with its note."""
    table = (ROOT / "docs/reference/torch_xla.md").read_text().partition("## The API")[2]
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \| (\w+) \| ?(.*?) \|$", table, re.MULTILINE)
    assert len(rows) == table.count("\n| `")
    assert {status for _, _, status, _ in rows} <= {"provided", "differs", "missing"}
    return {
        f"{module}.{name}".removeprefix("torch_xla."): note
        for module, names, status, note in rows
        if status in statuses
        for name in re.findall(r"`(\w+)`", names)
    }


def look_up(package, path):
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def test_what_is_listed_as_present_is():
    present = listed("provided", "differs")
    assert len(present) > 100
    for path in present:
        assert look_up("torch_xla", path) is look_up("torch_xlaplugin", path)


def test_what_is_listed_as_missing_says_so_with_the_same_advice():
    assert listed("missing") == ADVICE
    for path, advice in ADVICE.items():
        message = f"torch_xla has {path}, but torch_xlaplugin does not. {advice} docs/"
        with pytest.raises(AttributeError, match=re.escape(message)):
            look_up("torch_xla", path)


@pytest.mark.parametrize("package", ["torch_xla", "torch_xlaplugin"])
@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("import {}.experimental.callback", ModuleNotFoundError, "Use `add_step_closure`"),
        ("from {}.experimental.callback import x", ModuleNotFoundError, "Use `add_step_closure`"),
        ("from {}.experimental import callback", ImportError, "Use `add_step_closure`"),
        ("from {}.core.xla_model import send", ImportError, "Use `collective_permute`"),
        ("import {}.no_such.module", ModuleNotFoundError, "does not have all the names"),
        ("import {0}; {0}._XLAC._no_such", AttributeError, "does not have all the names"),
    ],
)
def test_every_way_to_ask_gets_the_explanation(package, statement, error, message):
    with pytest.raises(error, match=f"{message}.*docs/reference/torch_xla.md"):
        exec(statement.format(package), {})


@pytest.mark.parametrize("package", ["torch_xla", "torch_xlaplugin"])
def test_probes_work(package):
    assert importlib.util.find_spec(f"{package}.experimental.callback") is None
    assert not hasattr(look_up(package, "core.xla_model"), "send")
    with pytest.raises(ModuleNotFoundError) as caught:
        importlib.import_module(f"{package}.version")
    assert caught.value.name == f"{package}.version"


def test_other_packages_keep_their_own_errors():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'json\.no_such'$"):
        importlib.import_module("json.no_such")


def test_the_alias_has_its_distributions_version():
    project = tomllib.loads((ROOT / "compat" / "pyproject.toml").read_text())["project"]
    assert Version(torch_xla.__version__).public == Version(project["version"]).public


def test_without_compat_no_other_program_is_changed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "entry-points" not in project  # torch and Lightning load those of any distribution.
    run_python("""
        import sys
        sys.modules["torch_xla"] = None  # To every probe, it is not installed.
        import accelerate, torch

        assert accelerate.Accelerator().device.type != "xla"
        assert "torch_xlaplugin" not in sys.modules
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    """)
