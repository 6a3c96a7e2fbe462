"""Under `auto`, what gets compiled and when."""

import itertools
import threading
import time
from collections import OrderedDict, deque

import pytest
import torch
from support import XLA, assert_close, run_python, running, twins
from torch import nn

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._base import statistics
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor import compiler, policy, programs
from torch_xlaplugin.debug import explain, metrics

pytestmark = pytest.mark.cpu

# Each test has sizes of its own, so that it finds no program.
_widths = itertools.count(101)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    fresh = {"_records": OrderedDict(), "_owed": deque(), "_steps": deque([[], [], []], maxlen=3)}
    for name, value in (fresh | {"_marks": 0, "_repeats": 0, "_head_starts": 0}).items():
        monkeypatch.setattr(policy, name, value)
    _C.cool()
    with running("auto"):
        yield
        xm.wait_device_ops()


@pytest.fixture
def cheap(monkeypatch):
    """Whatever repeats has paid for its compile."""
    monkeypatch.setattr(policy, "cost_ns", lambda operators: 0)


def count(name):
    """Unlike `metrics`, this neither starts a compile nor waits for one."""
    return statistics.counters().get(name, 0)


def compiles():
    return count("PersistentCacheMiss") + count("PersistentCacheHit")


def programs_run():
    return count("ExecuteComputation") - count("InterpretedRun")


class Trainer:
    """Trains a network on the device, and its twin on the CPU."""

    def __init__(self):
        self.width = next(_widths)
        layers = [m for _ in range(7) for m in (nn.Linear(self.width, self.width), nn.Tanh())]
        self.models = twins(nn.Sequential(*layers))
        self.optimizers = [torch.optim.AdamW(model.parameters(), 1e-4) for model in self.models]

    def step(self, rows=4):
        x, losses = torch.randn(rows, self.width), []
        for model, optimizer, device in zip(
            self.models, self.optimizers, ("cpu", XLA), strict=True
        ):
            optimizer.zero_grad()
            losses.append(model(x.to(device)).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    def step_and_read(self, rows=4):
        assert_close(*self.step(rows), rtol=1e-4, atol=1e-6)


def wait_for_background():
    for compiled in compiler.running.copy():
        compiled.exception()


def test_shapes_that_never_repeat_reach_neither_jax_nor_the_compiler(monkeypatch):
    monkeypatch.setattr(xla._lowering.planner, "plan", None)
    trainer = Trainer()
    for rows in range(1, 30):
        trainer.step_and_read(rows)
    assert compiles() == programs_run() == 0
    assert metrics.metric_data("ExecuteTime")[0] == count("InterpretedRun") == 29


def test_a_step_that_repeats_goes_on_while_it_compiles_and_is_then_taken_over(cheap, monkeypatch):
    may_end, build = threading.Event(), compiler.builder
    monkeypatch.setattr(compiler, "builder", lambda *args: may_end.wait(60) and build(*args))
    trainer = Trainer()
    for _ in range(12):
        trainer.step_and_read()
    assert compiler.running and programs_run() == 0
    may_end.set()
    wait_for_background()
    metrics.clear_all()
    for _ in range(3):
        trainer.step_and_read()
    assert (programs_run(), count("InterpretedRun")) == (3, 0)
    trainer.step_and_read(rows=5)
    trainer.step_and_read()
    assert (programs_run(), compiles()) == (4, 0)


def test_only_the_part_that_repeats_is_compiled(cheap):
    width = next(_widths)
    reference, model = twins(nn.Sequential(*(nn.Linear(width, width) for _ in range(60))))

    def generate(model, device):
        history = torch.ones(1, width).to(device)
        for _ in range(20):
            history = torch.cat([history, model(history.mean(0, keepdim=True))])
            history.sum().item()
            wait_for_background()
        return history

    with torch.no_grad():
        assert_close(generate(model, XLA), generate(reference, "cpu"))
    assert compiles() == 1
    assert programs_run() >= 10


@pytest.mark.parametrize("wait", [xm.wait_device_ops, torch.xla.synchronize, metrics.clear_all])
def test_a_wait_after_marked_steps_ends_the_warm_up(wait):
    trainer = Trainer()
    # At the second size, the optimizer's call is hot already.
    for rows in (4, 8):
        for _ in range(3):
            _held = trainer.step(rows)
            xla.sync()
        assert rows > 4 or (compiles() == 0 and not compiler.running)
        wait()
        statistics.clear_counters()
        for _ in range(3):
            _held = trainer.step(rows)
            xla.sync()
        xm.wait_device_ops()
        assert (programs_run(), count("InterpretedRun"), compiles()) == (3, 0, 0)
    trainer.step_and_read()


def test_one_marked_step_is_enough_to_find_the_compile_time():
    _held = torch.ones(next(_widths)).to(XLA) * 2
    xla.sync()
    assert metrics.metric_data("CompileTime")[0] == 1


def test_marked_steps_of_ever_new_shapes_compile_only_the_first_few():
    for _ in range(12):
        _held = torch.ones(next(_widths)).to(XLA) * 2
        xla.sync(wait=True)
    assert compiles() == policy.HEAD_STARTS


def test_a_failed_compile_leaves_the_step_interpreted_with_one_warning(cheap, monkeypatch):
    monkeypatch.setattr(compiler, "builder", lambda *_: 1 / 0)
    trainer = Trainer()
    with pytest.warns(UserWarning, match="stays interpreted.*division by zero") as warnings:
        for _ in range(14):
            trainer.step_and_read()
            wait_for_background()
    assert len(warnings) == 1 and programs_run() == 0


def test_a_program_that_is_slower_than_the_interpreter_is_left(monkeypatch):
    x, pack = torch.ones(next(_widths)).to(XLA), programs.Program.pack
    monkeypatch.setattr(programs.Program, "pack", lambda *args: time.sleep(0.01) or pack(*args))
    for _ in range(30):
        x.add_(1)
        xla.sync(wait=True)
    assert programs_run() == 16
    assert x[0].item() == 31


def test_deterministic_algorithms_do_not_depend_on_the_clock():
    torch.use_deterministic_algorithms(True)
    try:
        assert (torch.ones(3).to(XLA) * 2).sum().item() == 6
    finally:
        torch.use_deterministic_algorithms(False)
    assert (programs_run(), count("InterpretedRun")) == (1, 0)


def test_explain_names_the_line_that_keeps_a_step_from_being_compiled():
    trainer = Trainer()
    with explain() as explanation:
        for rows in range(1, 10):
            trainer.step_and_read(rows)
    report = explanation.report
    assert {(run["way"], run["why"]) for run in report["runs"]} == {("interpreted", policy.NEW)}
    assert len(report["steps"]) == 9 and all(step["interpreting"] > 0 for step in report["steps"])
    (finding,) = (found for found in report["findings"] if found["kind"] == "interpreted")
    assert finding["line"] == f"{__file__}:{Trainer.step.__code__.co_firstlineno + 6}"
    assert f"aten::addmm of [{trainer.width}], [9, {trainer.width}]" in finding["summary"]


def test_exit_does_not_wait_for_a_compile_and_debug_output_says_why_steps_are_interpreted():
    program = """
        import time, torch, torch_xlaplugin as xla
        from torch_xlaplugin._executor import compiler

        compiler.builder = lambda *_: time.sleep(600)
        x = torch.zeros(3).to("xla")
        for _ in range(8):
            x += 1
            xla.sync()
        print(xla.runtime.execution(), x.tolist(), len(compiler.running))
    """
    run = run_python(program, XLA_EXECUTION="", PT_XLA_DEBUG="1")
    assert run.stdout == "auto [8.0, 8.0, 8.0] 1\n"
    for why in (policy.NEW, policy.COMPILING):
        assert f"Interpreted 1 operators, because {why}" in run.stderr


@pytest.mark.parametrize("work", ["jax.jit(many_terms()).lower(1.0)", "Lingering()"])
def test_exit_is_clean_while_a_compile_is_inside_python(work):
    program = f"""
        import threading, time, jax, torch, torch_xlaplugin as xla
        from torch_xlaplugin._executor import compiler

        def many_terms():
            return lambda x: sum(x * n for n in range(99))

        class Lingering:  # As in a callback of the garbage collector, no error can leave it.
            def __del__(self):
                while not has_lingered:
                    has_begun.set()
                    try:
                        time.sleep(0.1)
                    except SystemExit:
                        has_lingered.append(True)
                        raise

        def work_for_ever(*_):
            while True:
                {work}
                has_begun.set()

        has_begun, has_lingered, compiler.builder = threading.Event(), [], work_for_ever
        x = torch.zeros(3).to("xla")
        for _ in range(8):
            x += 1
            xla.sync()
        has_begun.wait()
    """
    assert "Traceback" not in run_python(program, XLA_EXECUTION="").stderr


def test_the_way_is_read_as_people_type_it(monkeypatch):
    xla.runtime.set_execution(" Interpret")
    assert xla.runtime.execution() == "interpret"
    with pytest.raises(ValueError, match="'lazy' is not a way to run: use auto, compile or"):
        xla.runtime.set_execution("lazy")
    monkeypatch.setattr(xla._executor.execution, "_asked", None)
    monkeypatch.setenv("XLA_EXECUTION", "fast")
    with pytest.raises(ValueError, match="XLA_EXECUTION='fast' is not a way"):
        xla.runtime.execution()
    monkeypatch.undo()


def test_a_head_start_compiles_the_very_step_that_has_an_index_check():
    width = next(_widths)
    layers = [nn.Linear(width, width) for _ in range(6)]
    model = nn.Sequential(*layers).to(XLA)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(8):
        optimizer.zero_grad()
        x, y = torch.randn(4, width).to(XLA), torch.randint(width, (4,)).to(XLA)
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        xla.sync()
        wait_for_background()
    assert compiles() == 1 and programs_run() >= 3
