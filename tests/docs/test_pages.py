"""The code in the README and the manual works, and their links lead somewhere.

A page's Python blocks are one program, except one that starts with `# NAME.py`, which is saved for
the page's commands. A `text` block is a sample of what the commands before it print. Commands that
would install something or run these tests are run with `--dry-run`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDE = [page for page in PAGES if page.parent.name == "guide" or page.parent == ROOT]

_DRY_RUNS = """
set -e
pip() { (cd "$CLONE" && python -m pip "$@" --dry-run --no-deps --no-index --no-build-isolation); }
make() { command make --dry-run -C "$CLONE" "$@"; }
"""


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(folder, *command):
    environment = os.environ | {
        "CLONE": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PJRT_DEVICE": "CPU",
        "XLA_EXECUTION": "",  # As users have it.
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def words(text):
    return set(re.findall(r"\b[A-Za-z_]{4,}\b", text))


@pytest.mark.parametrize(
    "page",
    GUIDE + [p for p in PAGES if p.parent.name == "reference" and "python" in dict(blocks(p))],
    ids=name_of,
)
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    found = [(kind, code) for kind, code in blocks(page) if page in GUIDE or kind == "python"]
    assert found and {kind for kind, _ in found} <= {"python", "sh", "text"}
    program, printed = "", ""
    for code in (code for kind, code in found if kind == "python"):
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code)
            assert any(kind == "sh" and file[1] in commands for kind, commands in found)
        else:
            program += code
    (tmp_path / "page.py").write_text(program)
    run(tmp_path, sys.executable, "page.py")
    for kind, code in found:
        if kind == "sh":
            printed = run(tmp_path, "bash", "-c", _DRY_RUNS + code)
        elif kind == "text":
            assert words(code) - words(printed) == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=name_of
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)}" not in readme] == []
