"""What eager would give for a call, and whether it would refuse it, without the data."""

import functools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torch_xlaplugin._lowering.frontend import patterns, schemas
from torch_xlaplugin._lowering.frontend.registry import INFERENCES
from torch_xlaplugin._lowering.ir.specs import (
    Argument,
    Arguments,
    Layout,
    Number,
    Operand,
    Returned,
    leaves,
    map_leaves,
)

_MAX_PROBED_ELEMENTS = 1 << 15
_MAX_ELEMENTS_OF_USUAL_DTYPES = 1 << 20
_MAX_ELEMENTS_OF_OTHER_DTYPES = 1 << 25
_MATMULS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot"})
_HALVES = (torch.float16, torch.bfloat16)

# Some CPU kernels trust their indices, so made-up data must be in range: 0 for an argument with
# such a name, and elsewhere 1, which is a valid divisor, length and LAPACK pivot.
_POSITIONS = re.compile("ind(ex|ices)|target|offset|sorter|mask|info")

_MAX_PATTERNS = 1 << 12
_results: dict[Any, list[patterns.Result]] = {}
_accepted_patterns: dict[Any, bool] = {}
_accepted: set[tuple[OpOverload, str]] = set()


class Objection(Exception):  # noqa: N818 (a verdict, which users never see)
    """The arguments look wrong. The CPU kernel decides, and supplies the error message."""


def stand_ins(arguments: Arguments, device: str, make: Any = None) -> list[Any]:
    """Real arguments for described ones, on `device`."""

    def convert(item: Argument) -> Any:
        if isinstance(item, Operand):
            return make(item) if make else item.empty(device)
        if isinstance(item, Number):
            return item.example
        return torch.device(device) if isinstance(item, torch.device) else item

    return map_leaves(convert, arguments)


def layouts_of(results: Sequence[object]) -> list[Returned]:
    return map_leaves(lambda r: Layout.of(r) if isinstance(r, torch.Tensor) else r, results)


def infer(op: OpOverload, arguments: Arguments) -> list[Returned] | None:
    """The layouts of the results that are not arguments, or None if Meta cannot tell."""
    if not is_plain(op):
        return _ask_meta(op, arguments)
    pattern = patterns.Pattern(op, arguments)
    if known := _results.get(pattern.key):
        return list(map(pattern.layout, known))
    layouts = _ask_meta(op, arguments)
    results = [result for result in map(pattern.described, layouts or ()) if result]
    if layouts and len(results) == len(layouts):
        _make_room(_results)[pattern.key] = results
    return layouts


def _make_room(known: dict[Any, Any]) -> dict[Any, Any]:
    if len(known) >= _MAX_PATTERNS:
        known.clear()
    return known


def _ask_meta(op: OpOverload, arguments: Arguments) -> list[Returned] | None:
    try:
        result = schemas.invoke(INFERENCES.get(op, op), op, stand_ins(arguments, "meta"))
    except NotImplementedError:
        return None
    except Exception as error:
        if "meta tensor" in str(error):
            return None  # The kernel wanted to look at the data.
        raise Objection from error
    return layouts_of(schemas.fresh_returns(op, result))


@functools.cache
def is_plain(op: OpOverload) -> bool:
    """Whether the CPU kernel's checks see only dtypes, and which sizes are equal."""
    op = schemas.functional_of(op) or op
    tagged = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    return tagged or schemas.base_name(op) in _MATMULS


def _probe(op: OpOverload, arguments: Arguments, sizes: dict[int, int]) -> Exception | None:
    operands = [item for item in leaves(arguments) if isinstance(item, Operand)]
    # Accelerators have half-precision kernels that the CPU lacks.
    floats = {operand.dtype for operand in operands if operand.dtype.is_floating_point}
    as_float = len(floats) == 1 and not any(isinstance(a, torch.dtype) for a in arguments)

    def make(name: str, operand: Operand) -> torch.Tensor:
        dtype = torch.float32 if as_float and operand.dtype in _HALVES else operand.dtype
        shape = [sizes.get(size, size) for size in operand.shape]
        is_position = _POSITIONS.search(name) and not (dtype.is_floating_point or dtype.is_complex)
        return torch.full(shape, 0 if is_position else 1, dtype=dtype)

    with warnings.catch_warnings(action="ignore"):
        try:
            values = [
                torch.Generator()
                if name == "generator"
                else stand_ins([value], "cpu", functools.partial(make, name))[0]
                for name, value in schemas.named(op, arguments).items()
            ]
            with torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in op.tags):
                schemas.invoke(op, op, values)
        except Exception as error:
            return error
    return None


def _elements(shapes: list[tuple[int, ...]], sizes: dict[int, int]) -> int:
    return sum(math.prod(sizes.get(size, size) for size in shape) for shape in shapes)


def _fewer_rows(op: OpOverload, arguments: Arguments) -> dict[int, int]:
    """Maps large batch sizes to small ones. A batch size is one that only occurs in dimension 0.

    Other sizes may depend on each other in ways that no kernel checks.
    """
    flat = list(leaves(arguments))
    shapes = [item.shape for item in flat if isinstance(item, Layout) and item.shape]
    tied = {size for shape in shapes for size in shape[1:]} | {n for n in flat if type(n) is int}
    # A vector may hold weights or statistics, whose length is a product of other sizes.
    batches = sorted({s[0] for s in shapes if len(s) > 1 or len(s) == max(map(len, shapes))} - tied)
    sizes = {size: rank + 2 for rank, size in enumerate(size for size in batches if size > 64)}

    def shrunk(item: Argument) -> Any:
        if not isinstance(item, Operand):
            return item
        like = Layout.contiguous([sizes.get(size, size) for size in item.shape], item.dtype)
        return Operand(like.shape, like.strides, item.dtype, item.index)

    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about made-up shapes.
            return sizes if sizes and infer(op, map_leaves(shrunk, arguments)) else {}
    except Objection:
        return {}


def _dtypes(items: Any) -> set[torch.dtype]:
    return {item.dtype for item in leaves(items) if isinstance(item, Layout)}


def _kinds(item: Argument) -> Any:
    if isinstance(item, Layout):
        return item.dtype, len(item.shape)
    return type(item) if isinstance(item, Number | float) else item


def refusal(op: OpOverload, arguments: Arguments, results: Any = None) -> Exception | None:
    """The error that the CPU kernel raises on made-up data. Meta accepts much that eager refuses.

    With the `results` of a call that looks right, this is cheap. Large operands are shrunk where
    that is safe, and a large call is trusted once one with its dtypes and options has passed.
    """
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return None
    if results is None or not is_plain(op):
        return _refusal(op, arguments, results)
    if (key := patterns.Pattern(op, arguments).key) in _accepted_patterns:
        return None
    if not (error := _refusal(op, arguments, results)):
        _make_room(_accepted_patterns)[key] = True
    return error


def _refusal(op: OpOverload, arguments: Arguments, results: Any) -> Exception | None:
    shapes = [item.shape for item in leaves([arguments, results]) if isinstance(item, Layout)]
    if results is None or _elements(shapes, {}) <= _MAX_PROBED_ELEMENTS:
        return _probe(op, arguments, {})
    if is_plain(op):
        large = sorted({size for shape in shapes for size in shape if size > 1})
        sizes = {size: rank + 2 for rank, size in enumerate(large)}
        return _probe(op, arguments, sizes) and _probe(op, arguments, {})
    kinds = op, repr([_kinds(item) for item in leaves(arguments) if type(item) is not int])
    if kinds in _accepted:
        return None
    sizes = _fewer_rows(op, arguments)
    dtypes = _dtypes(arguments) or _dtypes(results)
    is_usual = [dtype.is_floating_point for dtype in dtypes - {torch.int64}] == [True]
    most = _MAX_ELEMENTS_OF_USUAL_DTYPES if is_usual else _MAX_ELEMENTS_OF_OTHER_DTYPES
    if _elements(shapes, sizes) > most:
        return None
    if not (error := _probe(op, arguments, sizes)):
        _accepted.add(kinds)
    return error and _probe(op, arguments, {}) if sizes else error
