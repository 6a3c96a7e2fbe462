"""Under `auto`, what gets compiled and when."""

import itertools
import threading
import time
from unittest import mock

import pytest
import torch
from support import XLA, assert_close, run_python, running, twins, unbounded
from torch import nn

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._base import statistics
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.tiering import policy
from torch_xlaplugin.debug import explain, metrics

pytestmark = pytest.mark.cpu

# Each test has sizes of its own, so that it finds no program.
_widths = itertools.count(101)


@pytest.fixture(autouse=True)
def _auto():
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
    for compiled in executor.compiler.running.copy():
        compiled.exception()


def test_shapes_that_never_repeat_reach_neither_jax_nor_the_compiler(monkeypatch):
    monkeypatch.setattr(xla._lowering.frontend.planner, "plan", None)
    trainer = Trainer()
    for rows in range(1, 30):
        trainer.step_and_read(rows)
    assert compiles() == programs_run() == 0
    assert metrics.metric_data("ExecuteTime")[0] == count("InterpretedRun") == 29


def test_a_step_that_repeats_goes_on_while_it_compiles_and_is_then_taken_over(monkeypatch):
    may_end, build = threading.Event(), executor.compiler.builder
    monkeypatch.setattr(
        executor.compiler, "builder", lambda *args: may_end.wait(60) and build(*args)
    )
    monkeypatch.setattr(policy, "cost_ns", lambda operators: 1)
    monkeypatch.setattr(policy, "_OVERLAP", 1e12)
    trainer = Trainer()
    for _ in range(12):
        trainer.step_and_read()
    assert executor.compiler.running and programs_run() == 0
    may_end.set()
    metrics.clear_all()
    for _ in range(3):
        trainer.step_and_read()
    assert (programs_run(), count("InterpretedRun")) == (3, 0)
    trainer.step_and_read(rows=5)
    trainer.step_and_read()
    assert (programs_run(), compiles()) == (4, 0)


def test_only_the_part_that_repeats_is_compiled(cheap):
    width = next(_widths)
    layers = (m for _ in range(60) for m in (nn.Linear(width, width), *[nn.Softsign()] * 2))
    reference, model = twins(nn.Sequential(*layers))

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


def test_a_long_program_starts_with_no_openmp_thread_spinning_beside_it():
    run_python(
        """
        import os, torch, torch_xlaplugin
        torch.set_num_threads(3)
        x = torch.ones(512, 512)
        on_device = x.to("xla")
        def threads():
            return set(os.listdir("/proc/self/task"))
        def threads_ended_by(step):
            x.sin()
            before = threads()
            step().item()
            return len(before - threads())
        assert threads_ended_by(on_device[0].sum) == 0
        assert threads_ended_by(lambda: (on_device @ on_device).sum()) == 2
        assert torch.get_num_threads() == 3 and (x @ x).min() == 512
        """,
        XLA_EXECUTION="compile",
    )


def test_a_forked_child_does_not_wait_for_its_parents_openmp_threads():
    run_python(
        """
        import os, signal, torch
        torch.set_num_threads(3)
        x = torch.ones(512, 512).exp()
        if os.fork():
            raise SystemExit(bool(os.wait()[1]))
        signal.alarm(120)
        torch.set_num_threads(1)
        import torch_xlaplugin
        assert (x.to("xla") @ x.to("xla")).amin().item() > 512
        """,
        XLA_EXECUTION="compile",
    )


def test_layers_between_new_calls_stay_interpreted_however_large_their_weights(cheap):
    """As in a decoder with a growing cache. Its last layer and its head end the segment."""
    weight, length = torch.randn(2048, 2048).to(XLA), itertools.count(1)

    def layer(x, cache):
        x = x + cache.mean()
        for _ in range(25):
            x = x.sin() * 2
        return x @ weight

    for _ in range(8):
        x, cache = torch.ones(1, 2048).to(XLA), torch.ones(next(length)).to(XLA)
        for _ in range(4):
            x = layer(x, cache)
        x.sum().item()
    assert compiles() == programs_run() == 0


@pytest.mark.parametrize("wait", [xm.wait_device_ops, torch.xla.synchronize, metrics.clear_all])
def test_a_wait_after_marked_steps_ends_the_warm_up(wait):
    trainer = Trainer()
    # At the second size, the optimizer's call is hot already.
    for rows in (4, 8):
        for _ in range(3):
            _held = trainer.step(rows)
            xla.sync()
        assert rows > 4 or (compiles() == 0 and not executor.compiler.running)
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
    assert compiles() == policy.EARLY_COMPILES


def test_a_failed_compile_leaves_the_step_interpreted_with_one_warning(cheap, monkeypatch):
    monkeypatch.setattr(executor.compiler, "builder", lambda *_: 1 / 0)
    trainer = Trainer()
    with pytest.warns(UserWarning, match="stays interpreted.*division by zero") as warnings:
        for _ in range(14):
            trainer.step_and_read()
            wait_for_background()
    assert len(warnings) == 1 and programs_run() == 0


def _ways_and_weights(steps=24):
    """Whether each step of a seeded run had a program, and the bits that it ends with."""
    torch.manual_seed(3)
    layers = [m for _ in range(10) for m in (nn.Linear(23, 23), nn.GELU())]
    model, ways = nn.Sequential(*layers).to(XLA), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        before = programs_run()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step // 18)
        (loss := model(torch.randn(4, 23).to(XLA)).square().mean()).backward()
        optimizer.step()
        loss.item()
        ways.append(programs_run() > before)
    return ways, model[0].weight.tolist()


def test_the_step_that_switches_depends_on_neither_the_compiles_speed_nor_the_cache(monkeypatch):
    monkeypatch.setattr(policy, "cost_ns", lambda operators: 2e6)
    monkeypatch.setattr(policy, "_OVERLAP", 0.5)
    runs, build = [], executor.compiler.builder
    for delay in 0, 0, 0.3:
        monkeypatch.setattr(
            executor.compiler, "builder", lambda *a, s=delay: time.sleep(s) or build(*a)
        )
        executor.programs.entries.clear()
        executor.policy._restart(is_repeatable=False)
        runs.append(_ways_and_weights())
    assert runs[0] == runs[1] == runs[2]
    assert {*runs[0][0]} == {False, True} and count("PersistentCacheHit")


def test_with_cudnns_flag_a_second_seeded_run_switches_where_the_first_did(monkeypatch):
    monkeypatch.setattr(policy, "cost_ns", lambda operators: 2e6)
    with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        first = _ways_and_weights()
        assert _ways_and_weights() == first
    assert {*first[0]} == {False, True} and compiles() == 1


def test_deterministic_algorithms_stay_interpreted(cheap):
    torch.use_deterministic_algorithms(True)
    try:
        assert not any(_ways_and_weights(8)[0])
    finally:
        torch.use_deterministic_algorithms(False)
    assert compiles() == 0


def test_an_interrupt_while_a_call_is_planned_is_raised(cheap, monkeypatch):
    monkeypatch.setattr(
        xla._lowering.frontend.planner, "plan", mock.Mock(side_effect=KeyboardInterrupt)
    )
    trainer = Trainer()
    with pytest.raises(KeyboardInterrupt):
        for _ in range(8):
            trainer.step_and_read()
    monkeypatch.undo()
    trainer.step_and_read()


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
        from torch_xlaplugin._executor.executor import executor

        executor.compiler.builder = lambda *_: time.sleep(600)
        x = torch.zeros(3).to("xla")
        for _ in range(8):
            x += 1
            xla.sync()
        print(xla.runtime.execution(), x.tolist(), len(executor.compiler.running))
    """
    run = run_python(program, XLA_EXECUTION="", PT_XLA_DEBUG="1")
    assert run.stdout == "auto [8.0, 8.0, 8.0] 1\n"
    for why in (policy.NEW, policy.COMPILING):
        assert f"Interpreted 1 operators, because {why}" in run.stderr


@pytest.mark.parametrize("work", ["jax.jit(many_terms()).lower(1.0)", "Lingering()"])
@pytest.mark.sampled(1)
def test_exit_is_clean_while_a_compile_is_inside_python(work):
    program = f"""
        import threading, time, jax, torch, torch_xlaplugin as xla
        from torch_xlaplugin._executor.executor import executor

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

        has_begun, has_lingered, executor.compiler.builder = threading.Event(), [], work_for_ever
        x = torch.zeros(3).to("xla")
        for _ in range(8):
            x += 1
            xla.sync()
        has_begun.wait()
    """
    assert "Traceback" not in run_python(program, XLA_EXECUTION="").stderr


def test_the_mode_is_read_as_people_type_it(monkeypatch):
    xla.runtime.set_execution(" Interpret")
    assert xla.runtime.execution() == "interpret"
    with pytest.raises(ValueError, match="'lazy' is no execution mode: use auto, compile or"):
        xla.runtime.set_execution("lazy")
    monkeypatch.setattr(executor.mode, "requested", None)
    monkeypatch.setenv("XLA_EXECUTION", "fast")
    with pytest.raises(ValueError, match="XLA_EXECUTION='fast' is no execution mode"):
        xla.runtime.execution()
    monkeypatch.undo()


@pytest.mark.parametrize("send", [lambda y: y.to(XLA), unbounded], ids=["at the call", "late"])
def test_an_early_compile_compiles_the_very_step_that_has_an_index_check(send, monkeypatch):
    monkeypatch.setattr(policy, "_OVERLAP", 0)
    width = next(_widths)
    layers = [nn.Linear(width, width) for _ in range(6)]
    model = nn.Sequential(*layers).to(XLA)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(8):
        optimizer.zero_grad()
        x, y = torch.randn(4, width).to(XLA), send(torch.randint(width, (4,)))
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        xla.sync()
        wait_for_background()
    assert compiles() == 1 and programs_run() >= 3


def test_a_step_that_shares_most_of_its_calls_with_a_compiled_one_is_compiled_too():
    """Its own calls run eagerly at first, and each cuts the recorded ones before it."""
    x = torch.randn(8, 8).to(XLA)

    def steps(between):
        for _ in range(3):
            for _ in range(2):
                y = x
                for _ in range(12):
                    y = between((y @ x).tanh())
                xla.sync()
            xla.sync(wait=True)

    steps(lambda y: y)
    steps(torch.sin)
    metrics.clear_all()
    steps(torch.sin)
    assert metrics.counter_value("ExecuteComputation") == 6
    assert metrics.counter_value("InterpretedRun") is None
