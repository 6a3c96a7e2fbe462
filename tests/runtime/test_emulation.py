"""With XLA_EMULATE, the CPU acts as an accelerator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

from torch_xlaplugin._runtime import platforms

TESTS = Path(__file__).parents[1]
both = pytest.mark.parametrize("platform", ["cuda", "tpu"])


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        (" CUDA ", "NVIDIA H100 80GB HBM3"),
        ("gpu", "NVIDIA H100 80GB HBM3"),
        ("Tesla T4", "Tesla T4"),
        ("Tpu", "TPU v5 lite"),
        ("", None),
        ("0", None),
    ],
)
def test_names_are_read_as_people_type_them(monkeypatch, given, kind):
    monkeypatch.setenv("XLA_EMULATE", given)
    found = platforms.emulated()
    assert (found and found.kind_of(None)) == (kind and f"{kind} (emulated)")


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("XLA_EMULATE", "1")
    with pytest.raises(ValueError, match=r"XLA_EMULATE='1' .* cuda, tpu, or one of the GPUs t4"):
        platforms.emulated()


@both
@pytest.mark.sampled(1)
def test_it_acts_as_the_platform_and_says_that_it_is_emulated(platform):
    program = """
        import os, numpy, pytest, torch, torch_xlaplugin as xla
        import torch.nn.functional as F
        from torch_xlaplugin._debug import environment
        from torch_xlaplugin._executor.executor import executor
        from torch_xlaplugin._executor.compile import programs
        from torch_xlaplugin._runtime import transfers
        from torch_xlaplugin.amp import autocast
        from torch_xlaplugin.debug import metrics

        name = os.environ["XLA_EMULATE"].upper()
        assert (xla.runtime.device_type(), xla.runtime.execution()) == (name, "auto")
        said = f"{name} (emulated on the CPU)"
        assert any(line.endswith(said) for line in environment.describe("")[0])
        assert said in metrics.metrics_report() and said in metrics.short_metrics_report()

        x = torch.randn(4, 32, 32, 32).to("xla").requires_grad_()
        y = F.max_pool2d(F.conv2d(x, torch.randn(32, 32, 3, 3).to("xla")), 2)
        F.layer_norm(F.scaled_dot_product_attention(y, y, y), [15]).sum().backward()
        square = torch.randn(512, 512).to("xla")
        with autocast(x.device):
            product = square @ square
        assert product.dtype == {"CUDA": torch.float16, "TPU": torch.bfloat16}[name]
        xla.sync(wait=True)
        texts = (p.lower().as_text() for p in executor.programs.entries.values())
        assert all("xlaplugin" not in text.replace("xlaplugin_denormals", "") for text in texts)

        sent = torch.ones(1024).numpy()
        buffer = transfers.upload(sent)
        arrays = sent, transfers.fetch(buffer, (1024,))
        assert not any(numpy.shares_memory(array, numpy.asarray(buffer)) for array in arrays)
        with pytest.raises(BufferError):
            square.__dlpack__(copy=False)
    """
    run_python(program, XLA_EMULATE=platform, PJRT_DEVICE=platform, XLA_EXECUTION="auto")


@both
def test_its_memory_has_a_limit_and_tensors_count_against_it(platform):
    program = """
        import pytest, torch, torch_xlaplugin as xla, torch_xlaplugin.core.xla_model as xm

        share = lambda part: int(xm.get_memory_info()["bytes_limit"] * part) // 4
        assert 10**7 < 4 * share(1) < 10**8
        state, ballast = torch.zeros(3).to("xla"), torch.ones(share(0.6)).to("xla")

        def step():
            made = torch.rand(share(0.6), device="xla")
            state.add_(made[:3] + 1)
            xla.sync(wait=True)

        for too_much in (step, lambda: torch.ones(share(0.6)).to("xla")):
            with pytest.raises(torch.OutOfMemoryError, match="are free"):
                too_much()
        assert state.tolist() == [0, 0, 0]
        del ballast
        for _ in range(3):
            step()
        assert state.min() >= 3

        # A value that is only overwritten makes room for the new one.
        large = torch.ones(share(0.7)).to("xla")
        large.fill_(2)
        assert large.min() == 2
    """
    run_python(program, XLA_EMULATE=platform, XLA_PYTHON_CLIENT_MEM_FRACTION="0.001")


@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=pytest.mark.sweep)])
def test_a_sample_of_the_device_tests_and_the_operators_passes(platform):
    files = [
        "accelerator/test_cuda_lowerings.py",
        "accelerator/test_memory.py",
        "accelerator/test_uploads.py",
        "torch/test_dlpack.py",
        "conformance/test_op_db.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-m", "not cpu and not sweep"]
    variables = {"XLA_EMULATE": platform, "CONFORMANCE_CASES": "2"}
    run = subprocess.run(
        [*command, *files], cwd=TESTS, env=os.environ | variables, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
