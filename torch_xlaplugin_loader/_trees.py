"""The nesting of a program's arguments and results, as JSON. See docs/reference/export.md."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Tree = dict[str, Any]


class Record(dict[Any, Any]):
    """Stands for an object of a class that a file can only name. Fields are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This result has no field {name!r}, only {list(self)}.")
        return self[name]


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _constant(tree: Tree) -> Any:
    return float(tree["value"]) if tree["kind"] == "float" else tree["value"]


def build(tree: Tree, arrays: Sequence[Any]) -> Any:
    kind = tree["kind"]
    if kind == "array":
        return arrays[tree["index"]]
    if kind in ("constant", "float"):
        return _constant(tree)
    items = [build(item, arrays) for item in tree["items"]]
    if kind == "namedtuple":
        return _named_tuple(tree["name"], tuple(tree["keys"]))(*items)
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    return {"dict": dict, "object": Record}[kind](zip(tree["keys"], items, strict=True))


def leaves(tree: Tree) -> Iterator[Tree]:
    if "items" not in tree:
        yield tree
    for item in tree.get("items", ()):
        yield from leaves(item)


def match(
    tree: Tree, value: Any, where: str, unpack: Callable[[Any], Any]
) -> Iterator[tuple[int, str, Any]]:
    """The index, the place and the value of each array of `tree`.

    `unpack` turns an object into a mapping of its fields, if it can.
    """
    kind = tree["kind"]
    if kind == "array":
        yield tree["index"], where, value
    elif kind in ("constant", "float"):
        wanted = _constant(tree)
        # By their text, 1 is not True, 0.0 is not -0.0, and NaN is itself.
        if repr(value) != repr(wanted):
            raise ValueError(
                f"The program was exported with {where} fixed at {wanted!r}, but got {value!r}."
            )
    else:
        keys: Sequence[Any]
        if kind in ("dict", "object"):
            keys, value = tree["keys"], unpack(value) if kind == "object" else value
            fits = isinstance(value, Mapping) and set(value) == set(keys)
            wanted = f"the keys {keys}"
        else:
            keys = range(len(tree["items"]))
            fits = isinstance(value, tuple | list | collections.deque) and len(value) == len(keys)
            wanted = f"a sequence of {len(keys)}"
        if not fits:
            raise TypeError(f"The program takes {wanted} as {where}, but got {_outline(value)}.")
        for key, item in zip(keys, tree["items"], strict=True):
            yield from match(item, value[key], f"{where}[{key!r}]", unpack)


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    return type(value).__name__
