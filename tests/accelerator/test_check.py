"""The program behind `make gpu-check`."""

import io
import time

import check
import pytest


@pytest.fixture
def checker(tmp_path):
    return check.Check(io.StringIO(), tmp_path)


def test_its_tests_exist():
    assert all((check.ROOT / "tests" / f).is_file() for fs in check.TESTS.values() for f in fs)


def test_a_command_that_hangs_is_stopped_and_later_ones_are_not_started(checker, monkeypatch):
    monkeypatch.setattr(check, "SECONDS_TO_STOP", 0.2)
    program = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)"
    begun = time.monotonic()
    results = [checker.run(["-c", program], until=1).result for _ in range(2)]
    assert results == [check.NO_TIME] * 2 and time.monotonic() - begun < 60


@pytest.mark.parametrize(
    ("has_baseline", "baselines"), [(True, ["eager"] * 3 + ["inductor"]), (False, ["lazy"] * 3)]
)
def test_it_goes_on_after_a_failure(checker, monkeypatch, has_baseline, baselines):
    commands = []

    def run(arguments, until, **_):
        commands.append(arguments)
        return check.Outcome(1, 2.0, ["a | b"])

    monkeypatch.setattr(checker, "run", run)
    machine = {"is_emulated": False, "has_baseline": has_baseline}
    monkeypatch.setattr(checker, "start", lambda: machine)
    assert not check.run_all(checker)
    assert [c[c.index("--contenders") + 1] for c in commands if "benchmarks" in c] == baselines
    assert check.table(checker.rows).splitlines()[2] == r"| The AMP demo | FAILED | 2 | a \| b |"
    assert len(checker.rows) == 1 + len(check.TESTS) + len(baselines)


def test_failed_tests_are_named_even_if_the_time_ran_out(tmp_path):
    (report := tmp_path / "report.xml").write_text(
        '<testsuite><testcase name="a"/><testcase name="b"><failure/></testcase>'
        '<testcase name="c"><skipped/></testcase><testcase/></testsuite>'
    )
    found = check.summary(report, check.Outcome(None, 0, []))
    assert found == ("1 passed, 1 skipped, 1 failed: b", check.FAILED)
