"""Writes docs/reference/api.md from the docstrings. `make api` runs it."""

import inspect
import re
from pathlib import Path

import public_api

PAGE = Path(__file__).parents[2] / "docs/reference/api.md"

_HEAD = """<!-- Written by `make api` from the docstrings. Edit those. -->
# API reference

`import torch_xlaplugin` registers `torch.device("xla")`. With the distribution in `compat/`
installed, `torch_xla` and each `torch_xla.X` are the same module objects under another name.
Signatures follow torch_xla 2.4 and 2.9.
[settings.md](settings.md) has the environment variables and the limits.
"""
# Its functions have the meanings of torch.cuda's, unless they have a docstring.
LIKE_CUDA = "torch.xla"


def _cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def _own_text(value):
    """Not one that it has inherited, or has copied from a function of another library."""
    is_ours = public_api.is_ours(inspect.unwrap(value))
    return (value.__doc__ or "") if is_ours else ""


def _row(name, value, text):
    signature = re.sub(r"^\((self|cls)(, )?", "(", public_api.signature(value))
    return f"| `{_cell(name + signature)}` | {_cell(text)} |"


def _methods(name, value):
    for member in sorted(public_api.members(value)):
        method = getattr(value, member)
        if inspect.isroutine(method) and (text := _own_text(method)):
            yield _row(f"{name}.{member}", method, text)


def _modules():
    """A definition is described where it first appears, so shorter names come first."""
    ranks = {"torch_xlaplugin": -1, LIKE_CUDA: 1, "torch_xlaplugin._XLAC": 2}
    return sorted(public_api.modules(), key=lambda pair: (ranks.get(pair[0], 0), pair[0]))


def _definitions(module):
    for name in sorted(public_api.exported(module), key=str.lower):
        if not inspect.ismodule(value := getattr(module, name)):
            yield name, value


def undocumented():
    return [
        f"{path}.{name}"
        for path, module in _modules()
        for name, value in _definitions(module)
        if path != LIKE_CUDA and callable(value) and public_api.is_ours(value) and not value.__doc__
    ]


def text():
    lines, homes = [_HEAD], {}
    for path, module in _modules():
        rows, others, aliases = [], [], {}
        for name, value in _definitions(module):
            if not (callable(value) and _own_text(value)):
                others.append(f"`{name}`")
            elif (home := homes.setdefault(value, (path, name))) == (path, name):
                rows += [_row(name, value, _own_text(value)), *_methods(name, value)]
            elif home[1] == name:
                aliases.setdefault(home[0], []).append(f"`{name}`")
            else:
                rows.append(f"| `{name}` | The same as `{'.'.join(home)}`. |")
        if not (rows or others or aliases):
            continue
        lines += [f"## `{path}`\n", f"{inspect.getdoc(module)}\n"]
        if rows:
            lines += ["| Name | What it does |", "|---|---|", *rows, ""]
        lines += [f"From `{home}`: {', '.join(names)}.\n" for home, names in aliases.items()]
        if others:
            label = "As in `torch.cuda`" if path == LIKE_CUDA else "Other names"
            lines.append(f"{label}: {', '.join(others)}.\n")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text())
