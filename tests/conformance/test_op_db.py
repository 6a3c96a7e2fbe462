"""A slice of what `run.py` checks in full. Each commit has its own: see ../conftest.py."""

import os
import random

import expectations
import harness
import pytest
import samples

CASES_PER_MODE = int(os.environ.get("CONFORMANCE_CASES", 12))


def _slice():
    chooser = random.Random(os.environ["CONFORMANCE_SEED"])
    for mode in harness.MODES:
        names = [name for name, info in samples.OPERATORS.items() if harness.applies(info, mode)]
        yield from ((name, mode) for name in chooser.sample(names, CASES_PER_MODE))


def _case(name, mode):
    reason = expectations.KNOWN_FAILURES.get((name, mode))
    return pytest.param(name, mode, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


CASES = [_case(*case) for case in dict.fromkeys([*_slice(), *expectations.KNOWN_FAILURES])]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_the_device_agrees_with_the_cpu(name, mode):
    verdict = harness.check(samples.OPERATORS[name], mode)
    if verdict.status == "none":
        pytest.skip("The CPU accepts none of the samples.")
    assert verdict.status in ("right", "shapes"), verdict.detail
    assert set(verdict.fallbacks) <= expectations.FALLBACKS.keys(), verdict.why


def _other_executions():
    chooser = random.Random(os.environ["CONFORMANCE_SEED"])
    for execution in list(harness.EXECUTIONS)[2:]:
        cases = [case.values for case in CASES if not case.marks]
        is_mixed = len(set(harness.EXECUTIONS[execution])) > 1
        chosen = [case for case in cases if case[1] == "gradient"] if is_mixed else cases
        yield from ((execution, *case) for case in chooser.sample(chosen, len(chosen) // 3))


@pytest.mark.cpu
@pytest.mark.parametrize(("execution", "name", "mode"), list(_other_executions()))
def test_so_does_the_interpreter(monkeypatch, execution, name, mode):
    monkeypatch.setattr(harness, "execution", execution)
    verdict = harness.check(samples.OPERATORS[name], mode)
    assert verdict.status in ("right", "shapes", "none"), verdict.detail


def _padded_cases():
    plain = [c.values for c in CASES if not c.marks and c.values[1] in ("float32", "gradient")]
    return plain[::3]


@pytest.mark.parametrize(("name", "mode"), _padded_cases())
def test_so_does_a_padded_program(monkeypatch, name, mode):
    monkeypatch.setattr(harness, "execution", "padded")
    verdict = harness.check(samples.OPERATORS[name], mode)
    assert verdict.status in ("right", "exact", "none"), verdict.detail


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (lambda x: x * 1.001, "wrong"),
        (lambda x: x.double(), "wrong"),
        (lambda x: x[None], "wrong"),
        (lambda x: x.view(-7), "error"),
    ],
)
def test_the_harness_notices_a_fault(monkeypatch, fault, status):
    info = samples.OPERATORS["exp"]
    monkeypatch.setattr(info, "op", lambda x: x.exp() if x.is_cpu else fault(x.exp()))
    assert harness.check(info, "float32").status == status
