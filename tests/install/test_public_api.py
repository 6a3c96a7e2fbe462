"""The public API keeps what each release had, and grows only on purpose."""

import api_reference
import public_api
import pytest


@pytest.fixture(scope="module")
def current():
    return public_api.current()


def test_all_that_was_released_still_stands(current):
    assert [line for line in public_api.released() if not public_api.stands(line, current)] == []


def test_all_that_was_added_since_is_on_record(current):
    recorded = set(public_api.ADDED.read_text().splitlines())
    assert current - public_api.released() == recorded, "If this is meant, run `make api`."


@pytest.mark.parametrize(
    ("line", "stands"),
    [
        ("torch_xlaplugin.sync(wait=False)", True),
        ("torch_xlaplugin.sync(wait=True)", False),
        ("torch_xlaplugin.no_such_function()", False),
        ("torch_xlaplugin.no_such_module", False),
        ("torch_xlaplugin.core.xla_model.REDUCE_SUM = 'plus'", False),
        ("variable: XLA_NO_SUCH_SWITCH", False),
    ],
)
def test_a_break_is_seen(current, line, stands):
    assert public_api.stands(line, current) == stands


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [
        ("(a, *, b=1)", "(a=0, b=1, c=2, *rest, **options)", True),
        ("(a)", "(b)", False),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, /)", False),
        ("(a=1)", "(a)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a=1, b=1)", "(b=1, a=1)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_a_signature_may_only_widen(old, new, serves):
    assert public_api.serves(new, old) == serves


def test_the_reference_is_what_the_docstrings_say():
    assert api_reference.undocumented() == []
    assert api_reference.PAGE.read_text() == api_reference.text(), "Run `make api`."
