import collections
import importlib.util
import os
import random
import subprocess
import sys
import tempfile
import unittest

import pytest
import torch

# The user's own cache stays untouched, also by a fixture that outlasts a test.
_CACHE = tempfile.TemporaryDirectory()
os.environ["XLA_PERSISTENT_CACHE_PATH"] = _CACHE.name

# The interpreter would hide faults of the lowerings. The fixture `execution` tests each mode.
os.environ.setdefault("XLA_EXECUTION", "compile")

# The tests give torch one thread, and kernels that share out their work need two.
os.environ.setdefault("PJRT_NPROC", "2")

# torch's database of operators wants only this module's `TestCase`. A GPU's machine may lack it.
if not importlib.util.find_spec("expecttest"):
    sys.modules["expecttest"] = unittest

# Each commit checks another slice of the operators. Outside a checkout the seed is empty.
if "CONFORMANCE_SEED" not in os.environ:
    _commit = subprocess.getoutput("git rev-parse --short=8 HEAD 2>/dev/null")
    os.environ["CONFORMANCE_SEED"] = _commit

from support import MODES, running  # noqa: E402

import torch_xlaplugin  # noqa: E402
from torch_xlaplugin._base.extension import _C  # noqa: E402
from torch_xlaplugin._executor.executor import executor  # noqa: E402
from torch_xlaplugin._runtime import client  # noqa: E402
from torch_xlaplugin.debug import metrics  # noqa: E402

# Tests compare with the CPU, which has no TF32.
torch.backends.cudnn.allow_tf32 = False


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"CONFORMANCE_SEED={os.environ['CONFORMANCE_SEED']}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not item.get_closest_marker("sweep"):
            cases[item.nodeid.partition("[")[0], *mark.args].append(item)
    for (name, count), group in cases.items():
        random.Random(os.environ["CONFORMANCE_SEED"] + name).shuffle(group)
        for item in group[count:]:
            item.add_marker("sweep")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and not client.platform().is_host:
        pytest.skip("It holds only on the CPU platform.")


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    """Both caches start empty, so the compiles that a test counts do not depend on the order."""
    torch_xlaplugin.sync(wait=True)
    executor.renew()
    monkeypatch.setenv("XLA_PERSISTENT_CACHE_PATH", tempfile.mkdtemp(dir=_CACHE.name))
    metrics.clear_all()
    torch.manual_seed(0)


@pytest.fixture
def as_on_an_accelerator():
    """Attention with dropout is then one operator."""
    _C.set_accelerator(True)
    yield
    _C.set_accelerator(not client.platform().is_host)


@pytest.fixture
def set_budget(monkeypatch):
    def apply(size):
        monkeypatch.setenv("XLA_MEMORY_BUDGET", str(size))
        executor.mode.apply()

    yield apply
    apply("")


@pytest.fixture
def static_shapes(monkeypatch):
    monkeypatch.setenv("XLA_STATIC_SHAPES", "1")
    executor.renew()


# An accelerator interprets only small work, which tests/shapes checks.
@pytest.fixture(
    params=[MODES[0], *(pytest.param(mode, marks=pytest.mark.cpu) for mode in MODES[1:])]
)
def execution(request):
    with running(request.param):
        yield request.param
