"""Fails if a module outside the platform folders tells platforms apart by their names."""

import ast
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

NAMES = {"CPU", "CUDA", "GPU", "TPU"}
FOLDERS = "_runtime/platforms", "_lowering/platforms"
TESTS = {"startswith", "endswith", "answers_to", "isinstance"}


def is_platform(node: ast.AST | None) -> bool:
    """Its name, its object or its class, alone or in a collection."""
    match node:
        case ast.Constant(str(name)):
            return name.upper() in NAMES
        case ast.Name(name) | ast.Attribute(attr=name):
            return name.lstrip("_").upper() in NAMES and not name.islower()
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return any(map(is_platform, items))
    return False


def compared(node: ast.AST) -> Sequence[ast.AST | None]:
    match node:
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.MatchValue(value):
            return [value]
        case ast.Dict(keys):
            return [key for key in keys if isinstance(key, ast.Constant)]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments) if name in TESTS:
            return arguments
    return []


def problems(root: Path) -> Iterator[str]:
    for file in sorted(root.rglob("*.py")):
        if not any(file.is_relative_to(root / folder) for folder in FOLDERS):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if any(map(is_platform, compared(node))):
                    yield (
                        f"{file}:{node.lineno} compares a platform's name. Ask client.platform() "
                        "for the property that matters."
                    )


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
