"""The finder of this package's modules, under its own name and under torch_xla's.

What is missing gets an explanation, in an error of the usual type, so that `hasattr`, `find_spec`
and `except ImportError` still work.
"""

import dis
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from torch_xlaplugin._compat.missing import explanation

_PACKAGE = "torch_xlaplugin"
# Old pickles name classes by the private modules that defined them, so such a module needs a row
# here when it moves.
_MOVED = {
    "_rates": "_compat.progress",
    "amp.syncfree._adam": "_torch.optimizers.adam",
    "amp.syncfree._sgd": "_torch.optimizers.sgd",
    "distributed.spmd._mesh": "_distributed.mesh",
}


def _look_up(module: ModuleType, name: str) -> Any:
    full = f"{module.__name__}.{name}"
    plain = f"module {module.__name__!r} has no attribute {name!r}"
    if name.startswith("__") or not name.isidentifier():
        raise AttributeError(plain)
    if PathFinder.find_spec(full, vars(module).get("__path__", [])):
        # Importing torch_xla loads most of its modules, and scripts count on that.
        try:
            return importlib.import_module(full)
        except ModuleNotFoundError as error:
            raise AttributeError(f"{plain}: {error}") from error
    why, caller = explanation(full.partition(".")[2]), sys._getframe(1)
    # `from module import name` would replace an AttributeError, and its message with it.
    if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
        message = f"cannot import name {name!r} from {module.__name__!r}. {why}"
        raise ImportError(message, name=module.__name__)
    raise AttributeError(f"{plain}. {why}", name=name, obj=module)


def _explain_attributes(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(_look_up, module))


class _Public(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _explain_attributes(module)
        # Pickles then name a class by its public module, and its definition is free to move.
        for name, value in vars(module).items():
            is_hidden = isinstance(value, type) and value.__module__.startswith(f"{_PACKAGE}._")
            if is_hidden and name == value.__name__ and not name.startswith("_"):
                value.__module__ = module.__name__


class _Finder(MetaPathFinder, Loader):
    """As a loader it serves only aliases: the names under `torch_xla`, and those in `_MOVED`."""

    def __init__(self, hooks: Mapping[str, Callable[[], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if hook := self._hooks.get(package):
            hook()
        if not rest or sys.modules.get(package) is not sys.modules.get(_PACKAGE, self):
            return None
        real = f"{_PACKAGE}.{_MOVED.get(rest, rest)}"
        spec = PathFinder.find_spec(real, path)
        if real != name and (spec or rest in _MOVED):
            return ModuleSpec(name, self, loader_state=real)
        # `importlib.util.find_spec` asks the same finders as `import`, and has to get None.
        if not spec and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(f"No module named {name!r}. {explanation(rest)}", name=name)
        # Two of torch_xla's private modules are as widely used as its public ones.
        is_public = "._" not in name or rest.startswith(("_XLAC", "_internal"))
        if spec and is_public and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Public(name, spec.loader.path)
        return spec

    def exec_module(self, module: Any) -> None:
        # The import system hands out whatever is in `sys.modules` when this returns.
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def install(hooks: Mapping[str, Callable[[], None]]) -> None:
    """Call this before importing a public module. A hook runs at each import from its package."""
    _explain_attributes(sys.modules[_PACKAGE])
    sys.meta_path.insert(0, _Finder(hooks))
