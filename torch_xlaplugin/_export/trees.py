"""torch's pytree specs, as the trees of a saved program."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from torch_xlaplugin_loader._trees import Tree

_SEQUENCES = {tuple: "tuple", list: "list", collections.deque: "list"}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def constant(value: Any) -> Tree:
    if isinstance(value, float):
        return {"kind": "float", "value": repr(value)}  # JSON has no infinity or NaN.
    if value is not None and type(value) not in (bool, int, str):
        raise NotImplementedError(f"An exported program cannot take or return {value!r}.")
    return {"kind": "constant", "value": value}


def _are_names(names: Any, count: int) -> bool:
    is_sequence = isinstance(names, list | tuple) and len(names) == count
    return is_sequence and all(isinstance(name, str) for name in names)


def _field_names(context: Any, count: int) -> Sequence[Any]:
    """The names in a pytree context, as dataclasses and transformers keep them, or else indices."""
    first: Any = context[0] if isinstance(context, list | tuple) and context else None
    return next((names for names in (context, first) if _are_names(names, count)), range(count))


def unpack(value: Any) -> Any:
    """The fields of an object whose class torch's pytrees know, or else `value`."""
    if type(value) not in pytree.SUPPORTED_NODES or type(value) in (*_SEQUENCES, *_DICTS):
        return value
    children, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
    return dict(zip(_field_names(context, len(children)), children, strict=True))


def describe(spec: Any, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    items = [describe(child, leaves) for child in spec.children()]
    if spec.type in _SEQUENCES:
        return {"kind": _SEQUENCES[spec.type], "items": items}
    if spec.type in _DICTS:
        keys = list(spec.context[1] if spec.type is collections.defaultdict else spec.context)
        if odd := [key for key in keys if type(key) not in (str, int)]:
            raise NotImplementedError(
                f"The dicts of an exported program need str or int keys, and one has {odd[0]!r}."
            )
        return {"kind": "dict", "keys": keys, "items": items}
    cls = spec.context if spec.type is collections.namedtuple else spec.type
    names = getattr(cls, "__match_args__", ())
    if issubclass(cls, tuple) and _are_names(names, len(items)):
        return {"kind": "namedtuple", "name": cls.__name__, "keys": list(names), "items": items}
    keys = list(_field_names(spec.context, len(items)))
    return {"kind": "object", "name": cls.__name__, "keys": keys, "items": items}
