"""What a GPU program launches, read from its optimized HLO."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)
_DIMENSIONS = re.compile(r"\b[a-z]\w*\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,(){}]+)")
_CALLEES = re.compile(r"(?:calls|to_apply|body|condition|_computations?)=(\{.*?\}|%\S+)")
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-")

_CONTROL = frozenset({"while", "conditional", "call", "async-start"})
_FREE = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
    | {"after-all", "add-dependency"}
)


class Launches(TypedDict):
    kernels: int  # Kernels that XLA generates, as opposed to library calls.
    scalar_kernels: int  # Of those, the ones whose operands and results all have one element.
    copies: int
    library_calls: dict[str, int]


def count(hlo: str) -> Launches:
    """The body of a loop counts once, and so does each branch of a conditional."""
    computations = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in computations}
    (entry,) = (name for is_entry, name, _ in computations if is_entry)

    def walk(computation: str) -> Iterator[tuple[str, str]]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        shapes = {name: shape for name, shape, *_ in instructions}
        for _, shape, opcode, operands, rest in instructions:
            if opcode in _FREE or opcode.endswith("-done"):
                continue
            if opcode in _CONTROL:
                for callee in _NAME.findall(" ".join(_CALLEES.findall(rest))):
                    yield from walk(callee)
            elif opcode == "custom-call":
                yield "library", re.findall(r'custom_call_target="(.*?)"', rest)[0]
            elif opcode == "fft" or _COLLECTIVE.match(opcode):
                yield "library", opcode.removesuffix("-start")
            elif opcode.startswith("copy"):
                yield "copy", ""
            else:
                touched = " ".join([shape, *(shapes[name] for name in _NAME.findall(operands))])
                sizes = set(",".join(_DIMENSIONS.findall(touched)).split(","))
                yield "kernel", "scalar" if sizes <= {"", "1"} else ""

    found = Counter(walk(entry))
    scalar, copies = found["kernel", "scalar"], found["copy", ""]
    kernels = found["kernel", ""] + scalar
    calls = {name: n for (kind, name), n in sorted(found.items()) if kind == "library"}
    return Launches(kernels=kernels, scalar_kernels=scalar, copies=copies, library_calls=calls)
