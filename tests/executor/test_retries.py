"""A compile that fails is tried again in a plainer way, and lowerings can be turned off."""

import warnings

import jax
import pytest
import torch
from support import XLA, assert_close, calls, run_python, whole_numbers

from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.ops.matmul import plain_matmul
from torch_xlaplugin._runtime import client
from torch_xlaplugin.debug import metrics


def multiply(size=5):
    x = whole_numbers((size, size))
    assert_close((x.to(XLA) @ x.to(XLA)).cpu(), x @ x)


def cannot_compile(a, b, **_):
    return jax.ffi.ffi_call("xlaplugin_absent", a)(a, b)


def cannot_lower(a, b, **_):
    raise NotImplementedError("No such kernel")


@pytest.fixture
def broken(monkeypatch):
    """Gives every matmul a platform lowering that fails."""
    monkeypatch.setattr(plain_matmul, "replacements", [])
    platform = client.platform().backend
    monkeypatch.setitem(selection.NAMES, platform, set(selection.NAMES.get(platform, ())))
    return selection.replaces(plain_matmul, platform, "broken")


@pytest.mark.parametrize(
    ("form", "cause", "size"),
    [(cannot_compile, "xlaplugin_absent", 11), (cannot_lower, "No such kernel", 13)],
)
def test_a_platform_lowering_that_fails_gives_way_with_one_warning(broken, form, cause, size):
    broken(form)
    with pytest.warns(UserWarning, match=f"with portable lowerings.*{cause}") as caught:
        multiply(size)
        multiply(size + 1)
    assert [warning.filename for warning in caught] == [__file__]
    assert metrics.counter_value("RetriedCompile") == 2


def failing_unless(monkeypatch, is_plain, error):
    theirs, tried = jax.stages.Lowered.compile, []

    def compile_it(lowered, options):
        tried.append(options)
        if not is_plain(options):
            raise error
        return theirs(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_it)
    plainer = {"xla_gpu_enable_triton_gemm": False}
    monkeypatch.setattr(client.platform(), "plainer_options", plainer, raising=False)
    return tried


def has_no_triton(options):
    return options.get("xla_gpu_enable_triton_gemm") is False


def test_options_are_given_up_first_and_the_cache_remembers(monkeypatch):
    tried = failing_unless(monkeypatch, has_no_triton, RuntimeError("No tile sizes"))
    for _ in range(2):
        executor.renew()
        with pytest.warns(UserWarning, match="--xla_gpu_enable_triton_gemm=false.*No tile sizes"):
            multiply()
    assert len(tried) == 2


@pytest.mark.filterwarnings("ignore:XLA failed to compile")
def test_a_retry_for_lack_of_memory_is_not_kept(monkeypatch):
    tried = failing_unless(monkeypatch, has_no_triton, RuntimeError("RESOURCE_EXHAUSTED"))
    for _ in range(2):
        executor.programs.entries.clear()
        multiply()
    assert len(tried) == 4


def test_if_nothing_helps_the_first_failure_is_raised_and_state_stays(monkeypatch):
    state = torch.ones(2).to(XLA)
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        failing_unless(patch, lambda _: False, RuntimeError("The first cause"))
        with pytest.raises(RuntimeError, match="The first cause"):
            state.add_(1).tolist()
    assert state.tolist() == [1, 1]


@pytest.mark.cpu
@pytest.mark.parametrize("names", ["large_matmul", " Small-Matmul, large_matmul ", "all"])
def test_a_lowering_is_turned_off_by_name_also_in_the_cache(monkeypatch, names):
    multiply(512)
    assert calls("skipping_matmul") == 1
    executor.programs.entries.clear()
    monkeypatch.setenv("XLA_DISABLE_LOWERINGS", names)
    multiply(512)
    assert (calls("skipping_matmul"), metrics.counter_value("UncachedCompile")) == (0, 2)


def test_an_unknown_name_is_an_error_at_the_start():
    program = "import torch_xlaplugin; torch_xlaplugin.device()"
    run = run_python(program, check=False, XLA_DISABLE_LOWERINGS="cudnn")
    assert "names 'cudnn', which is no platform lowering" in run.stderr
    assert "cudnn_attention" in run.stderr.splitlines()[-1]
