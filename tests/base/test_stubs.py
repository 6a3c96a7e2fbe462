"""`_C.pyi` says what the extension has."""

import ast
import inspect
from pathlib import Path

import torch_xlaplugin
from torch_xlaplugin._base.extension import _C


def _declared(body):
    """Each name with its members, its number of parameters, or None for a value."""
    found = {}
    for node in body:
        match node:
            case ast.ClassDef():
                found[node.name] = _declared(node.body)
            case ast.FunctionDef() if "property" in map(ast.unparse, node.decorator_list):
                found[node.name] = None
            case ast.FunctionDef() if node.name != "__init__":
                found[node.name] = len(node.args.args) + bool(node.args.vararg)
            case ast.AnnAssign():
                found[node.target.id] = None
    return found


def _parameters(function):
    # pybind11 opens the docstring with the signature, where C++ types may hold commas.
    depth, count, signature = 0, 0, function.__doc__.partition(") -> ")[0].partition("(")[2]
    for character in signature:
        depth += (character in "[(<") - (character in "])>")
        count += character == "," and not depth
    return count + bool(signature)


def _defined(owner):
    found = {}
    for name, value in vars(owner).items():
        value = value.__func__ if isinstance(value, staticmethod) else value
        if name == "__init__" or name.startswith("_pybind11"):
            continue
        if inspect.isclass(value):
            found[name] = _defined(value)
        elif callable(value):
            found[name] = _parameters(value)
        elif not name.startswith("__"):
            found[name] = None
    return found


def test_the_stub_has_the_names_and_parameter_counts_of_the_extension():
    stub = Path(torch_xlaplugin.__file__).with_name("_C.pyi")
    assert _declared(ast.parse(stub.read_text()).body) == _defined(_C)
