"""Ctrl-C and other signals, really sent, at a moment that the test controls."""

import signal
import threading

import pytest
import torch
from support import XLA

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin._executor import flight
from torch_xlaplugin._executor.compile import compiler


@pytest.fixture(autouse=True)
def _default_handler():
    # A shell starts background jobs with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def stall(monkeypatch, owner, name):
    """Makes a function of a helper thread wait for `go`, press Ctrl-C, and wait for `resume`."""
    original, go, resume = getattr(owner, name), threading.Event(), threading.Event()

    def stalled(*arguments, **options):
        go.wait()
        if not resume.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            resume.wait()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, stalled)
    return go, resume


def test_an_interrupted_compile_loses_nothing(monkeypatch):
    x = torch.ones(19, device=XLA)
    xla.sync(wait=True)
    go, resume = stall(monkeypatch, compiler, "lower")
    x.mul_(19)
    with pytest.raises(KeyboardInterrupt):
        go.set()
        xla.sync()
    resume.set()
    x.add_(1)
    assert x.tolist() == [20] * 19


def test_an_interrupted_wait_loses_nothing(monkeypatch):
    go, resume = stall(monkeypatch, flight.Flight, "_retire")
    x = torch.ones(2, device=XLA) * 3
    xla.sync()
    with pytest.raises(KeyboardInterrupt):
        go.set()
        xm.wait_device_ops()
    resume.set()
    assert (x + 1).tolist() == [4, 4]


def test_an_interrupt_at_any_moment_of_a_loop_loses_nothing():
    x = torch.zeros(2, device=XLA)
    main = threading.main_thread().ident
    for attempt in range(60):
        timer = threading.Timer(0.002 + attempt * 1e-4, signal.pthread_kill, (main, signal.SIGINT))
        steps = x[0].item()
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                x.add_(1)
                steps += 1
                xla.sync()
        timer.join()
        assert x.tolist() in ([steps] * 2, [steps + 1] * 2)


@pytest.fixture
def handle():
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, previous)


def _send_after(seconds):
    arguments = threading.main_thread().ident, signal.SIGUSR1
    timer = threading.Timer(seconds, signal.pthread_kill, arguments)
    timer.start()
    return timer


def test_a_handler_can_read_tensors_at_any_moment_of_a_loop(handle):
    x, steps, seen = torch.zeros(2, device=XLA), 0, []
    handle(lambda *_: seen.append((x * 2).cpu()[0].item() / 2 - steps))
    for attempt in range(60):
        _send_after(0.001 + attempt * 1e-4)
        while len(seen) <= attempt:
            x.add_(1)
            steps += 1
            xla.sync()
    assert set(seen) <= {0, 1} and x.tolist() == [steps] * 2


def test_a_handler_that_raises_loses_nothing(handle):
    def leave(*_):
        raise TimeoutError

    handle(leave)
    x = torch.zeros(2, device=XLA)
    for attempt in range(60):
        steps = x[0].item()
        with pytest.raises(TimeoutError):
            _send_after(0.002 + attempt * 1e-4)
            while True:
                x.add_(1)
                steps += 1
                xla.sync()
        assert x.tolist() in ([steps] * 2, [steps + 1] * 2)


def test_a_handler_runs_during_a_compile_and_can_read_its_result(handle, monkeypatch):
    x, seen = torch.ones(31, device=XLA), []
    xla.sync(wait=True)
    lower, handled = compiler.lower, threading.Event()

    def lower_once_handled(*arguments, **options):
        _send_after(0)
        assert handled.wait(60)
        return lower(*arguments, **options)

    monkeypatch.setattr(compiler, "lower", lower_once_handled)
    handle(lambda *_: (handled.set(), seen.append(x.tolist())))
    x.mul_(31)
    xla.sync()
    assert seen == [[31] * 31]
