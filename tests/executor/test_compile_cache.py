import errno
import os
import stat
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Timer
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import XLA, run_python, samples

from torch_xlaplugin import runtime
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import cache_keys, compiler, disk_cache, programs, targets
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._runtime import client
from torch_xlaplugin._runtime.platforms import cuda
from torch_xlaplugin.debug import metrics


@pytest.fixture
def folder(tmp_path, monkeypatch):
    runtime.initialize_cache(tmp_path / "my cache")
    return tmp_path / "my cache"


def is_compiled(size=3):
    """Runs a step that the memory has forgotten, and says whether XLA had to compile it."""
    executor.programs.entries.clear()
    before = samples("CompileTime")
    assert (torch.ones(size).to(XLA) * 5).tolist() == [5] * size
    return samples("CompileTime") > before


def test_a_later_process_compiles_nothing_after_two_at_once(tmp_path):
    program = """
        import torch, torch_xlaplugin
        from torch_xlaplugin.debug import metrics
        torch.manual_seed(0)
        net = torch.nn.Conv2d(2, 3, 3).to("xla")
        optimizer = torch.optim.AdamW(net.parameters())
        for _ in range(3):
            net(torch.ones(2, 2, 6, 6, device="xla")).sum().backward()
            optimizer.step()
            torch_xlaplugin.sync()
        print(net.bias.sum().item(), metrics.counter_value("PersistentCacheMiss"))
    """

    def run(seed):
        variables = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        return run_python(program, **variables).stdout.split()

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run, (1, 2))
    assert first[0] == second[0]
    assert run(3) == [first[0], "None"]


def test_a_later_process_can_call_the_library_that_lowering_loads(tmp_path):
    program = """
        import torch
        from torch_xlaplugin.debug import metrics
        a = (torch.eye(4) * 4).to("xla")
        x = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(a).L, a, upper=False)
        print(x.sum().item(), metrics.counter_value("PersistentCacheMiss"))
    """
    runs = [run_python(program, XLA_PERSISTENT_CACHE_PATH=str(tmp_path)) for _ in range(2)]
    assert [run.stdout.split() for run in runs] == [["8.0", "1"], ["8.0", "None"]]


def test_hits_and_misses_are_counted_and_entries_are_private(folder):
    assert [is_compiled(), is_compiled()] == [True, False]
    assert [metrics.counter_value(f"PersistentCache{kind}") for kind in ("Hit", "Miss")] == [1, 1]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.chmod(0o666),
    ],
    ids=["truncated", "empty", "writable by others"],
)
def test_a_bad_entry_costs_one_compile(folder, damage):
    is_compiled()
    damage(*folder.iterdir())
    assert [is_compiled(), is_compiled()] == [True, False]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_costs_a_compile_and_leaves_nothing(folder, monkeypatch, code):
    def refuse(*paths):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    assert [is_compiled(), is_compiled()] == [True, True]
    assert list(folder.iterdir()) == []


def test_a_readonly_cache_is_read_and_not_written(folder):
    is_compiled(3)
    runtime.initialize_cache(str(folder), readonly=True)
    assert [is_compiled(3), is_compiled(4), is_compiled(4)] == [False, True, True]


def test_a_hit_lowers_nothing(folder, monkeypatch):
    x = torch.ones(200, 200).to(XLA)  # On the CPU its product is a call of our own.
    assert (x @ x).max().item() == 200
    executor.programs.entries.clear()
    monkeypatch.setattr(compiler, "lower", None)
    assert (x @ x).max().item() == 200
    assert metrics.counter_value("PersistentCacheHit") == 1


def test_steps_that_differ_in_one_detail_do_not_share_an_entry(folder):
    steps = [
        *(lambda x, n=n: x * n for n in (0.0, -0.0, 2, 2.5)),
        *(lambda x, dim=dim: x.cumsum(dim) for dim in (0, 1)),
        *(lambda x, row=row: x[row] + 1 for row in (0, 1)),
        *(lambda x, how=how: x.div(2, rounding_mode=how) for how in ("floor", "trunc")),
        lambda x: x - x.T,
        lambda x: x.T - x,
        lambda x: x.double() * 2,
    ]
    x = torch.tensor([[1.0, -3.0], [5.0, 8.0]])
    for step in steps * 2:
        executor.programs.entries.clear()
        assert repr(step(x.to(XLA)).tolist()) == repr(step(x).tolist())
    assert metrics.counter_value("PersistentCacheHit") == len(steps)


def test_an_edited_lowering_of_a_users_misses(tmp_path):
    program = """
        import torch, torch_xlaplugin.library
        @torch.library.custom_op("mine::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            raise NotImplementedError
        torch_xlaplugin.library.register_lowering(scale)(lambda x: x * {})
        print(scale(torch.ones(1).to("xla")).item())
    """
    for factor in 2.0, 3.0:
        run = run_python(program.format(factor), XLA_PERSISTENT_CACHE_PATH=str(tmp_path))
        assert float(run.stdout) == factor


@pytest.mark.parametrize("layer", ["_lowering", "_runtime", "_executor"])
def test_an_edit_in_any_folder_of_the_compiler_misses(tmp_path, layer):
    source = tmp_path / layer / "platforms/cuda/any.py"
    source.parent.mkdir(parents=True)
    source.write_text("before")
    before = cache_keys._sources(tmp_path)
    source.write_text("after")
    assert cache_keys._sources(tmp_path) != before


def test_the_key_covers_the_installed_sources():
    assert cache_keys._sources(Path(runtime.__file__).parent) == cache_keys._SOURCES


def test_prefixes_of_graphs_with_other_inputs_have_other_keys():
    def key(size):
        executor.programs.entries.clear()
        alive = [torch.ones(n).to(XLA) * 5 for n in (3, size)]
        assert alive[0].tolist() == [5] * 3
        (program,) = executor.programs.entries.values()
        prefix = targets.choose(program.graph.before(1, [0]), None)
        return cache_keys._of_graph(prefix, program.constants, [], {})

    assert key(4) != key(5)


def test_other_flags_miss(folder, monkeypatch):
    is_compiled()
    monkeypatch.setattr(compiler, "options", lambda _: {"xla_allow_excess_precision": True})
    assert is_compiled()


def test_another_cudnn_misses_and_has_its_own_autotuning(folder, monkeypatch):
    libraries = mock.Mock(cublas_get_version=lambda: 1, cuda_driver_get_version=lambda: 1)
    monkeypatch.setattr(cuda.jax_libraries, "cuda_versions", libraries)
    for name in ("library_versions", "autotuning_options"):
        monkeypatch.setattr(client.platform(), name, getattr(cuda.CUDA, name))
    for name in ("of_compiler", "_environment"):
        monkeypatch.setattr(cache_keys, name, getattr(cache_keys, name).__wrapped__)
    found = []
    for version in (91000, 91000, 92400):
        libraries.cudnn_get_version.return_value = version
        found.append(is_compiled())
    assert found == [True, False, True]
    assert len(list(folder.glob("xla-autotuning/*"))) == 2


def test_autotuning_is_kept_only_in_a_folder_that_can_be_trusted(folder):
    def options(readonly=False):
        runtime.initialize_cache(folder, readonly)
        found = cuda.CUDA.autotuning_options(
            lambda: executor.compiler.disk_cache.autotuning_folder("1"), readonly
        )
        return list(found.values())

    own = folder / "xla-autotuning/1"
    assert options(readonly=True) == [] and not folder.exists()
    assert options() == [str(own), "AUTOTUNE_CACHE_MODE_UPDATE"]
    assert options(readonly=True) == [str(own), "AUTOTUNE_CACHE_MODE_READ"]
    own.chmod(0o777)
    assert options() == []


def test_the_size_is_capped_and_other_files_are_left_alone(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    folder.mkdir()
    (folder / "notes.txt").write_text("x" * 5000)
    for age, key in enumerate("abcde"):
        executor.compiler.disk_cache.store(key, bytes(1000))
        os.utime(folder / f"{key}.xla-program", (age, age))
    assert sorted(path.stem for path in folder.iterdir()) == ["c", "d", "e", "notes"]


def test_a_file_is_no_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        runtime.initialize_cache(tmp_path / "file")


def test_the_memory_holds_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 2)
    for size in range(1, 5):
        assert (torch.ones(size).to(XLA) * 2).sum().item() == 2 * size
    assert len(executor.programs.entries) == 2


def test_the_users_xla_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_allow_excess_precision=true")
    target = targets.choose(RecordedGraph(_C.pending()), None)
    assert "xla_allow_excess_precision" not in compiler.options(target)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_compile_is_announced_on_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr(compiler, "QUIET_SECONDS", 0)
    compiled = Future()

    def is_terminal():
        Timer(0, compiled.set_result, ["done"]).start()
        return terminal

    monkeypatch.setattr("sys.stderr.isatty", is_terminal)
    compiler.wait_for(compiled, SimpleNamespace(nodes=range(1200)))
    assert compiled.done()
    assert ("compiling a step of 1,200 operators" in capsys.readouterr().err) == terminal
