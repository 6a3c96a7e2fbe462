"""Fails if a C++ file includes one of a higher layer, or if headers include each other."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["device", "trace", "aten", "ops", "interpreter", "cpu", "python"]  # Lowest first.


def problems(root: Path) -> Iterator[str]:
    includes = {
        file.relative_to(root).as_posix(): re.findall(r'^\s*#\s*include\s*"(.+?)"', text, re.M)
        for file in sorted([*root.rglob("*.cpp"), *root.rglob("*.h")])
        for text in [file.read_text()]
    }
    for name, included in includes.items():
        if (layer := name.partition("/")[0]) not in LAYERS:
            yield f"{name} is in none of the layers {', '.join(LAYERS)}."
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for other in included:
            if other not in includes or other.partition("/")[0] not in allowed:
                yield f"{name} includes {other}, which is no file of {', '.join(allowed)}."
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield f"These include each other: {', '.join(error.args[1])}."


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
