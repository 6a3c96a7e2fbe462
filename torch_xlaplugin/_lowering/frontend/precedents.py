"""Plans a call at a new size without JAX, once its form has been traced with dynamic sizes.

That trace holds for any sizes, so it tells which operands the call reads and what it checks.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xlaplugin._lowering.ir import forms
from torch_xlaplugin._lowering.ir.call import Body, Call, form_of, is_deterministic
from torch_xlaplugin._lowering.ir.sizes import Scope, Size, tracing
from torch_xlaplugin._lowering.ir.specs import Arguments
from torch_xlaplugin._lowering.ir.storage import Access

_MAX_FORMS = 1 << 11
_MAX_OF_A_FORM = 64
_SAMPLES, _MAX_TRIES = 3, 4


class _Sizes(NamedTuple):
    """A `Resizer` that puts numbers in the place of dynamic sizes."""

    values: dict[int, int]  # By register.

    def number(self, value: Any) -> int:
        return self.values[value.register] if isinstance(value, Size) else value

    def call(self, call: Any) -> Any:
        raise NotImplementedError


class _Precedent(NamedTuple):
    dynamic: Call
    sizes: Sequence[Size | int]  # In the order of the form's.

    def values(self, given: Sequence[int]) -> _Sizes | None:
        """None unless `given` has the same fixed sizes, and equal ones where these are one."""
        found: dict[int, int] = {}
        for size, value in zip(self.sizes, given, strict=True):
            if value != (
                found.setdefault(size.register, value) if isinstance(size, Size) else size
            ):
                return None
        return _Sizes(found)

    def applied(self, sizes: _Sizes) -> tuple[Any, Any]:
        """The call's returns and writes. Raises `KeyError` if they have sizes of their own."""
        writes = [
            write._replace(layout=forms.resized(sizes, write.layout))
            for write in self.dynamic.writes
        ]
        return forms.resized(sizes, self.dynamic.returns, has_sizes=True), writes


_known: OrderedDict[int, list[_Precedent]] = OrderedDict()
_names: set[str] = set()
_traced: dict[int, list[list[int]]] = {}  # By form, the sizes of calls that had no precedent.


def _note(exact: Call, dynamic: Call, sizes: Sequence[Size | int]) -> None:
    """`dynamic` is `exact`, resized to `sizes`."""
    is_alike = (exact.checks, exact.bounds_rule) == (dynamic.checks, dynamic.bounds_rule)
    resizes = any(write.resize for write in exact.writes)
    if exact.is_variant or resizes or not (is_alike and dynamic.reads_alike):
        return
    others = _known.pop(exact.form_of_body.name, [])[: _MAX_OF_A_FORM - 1]
    _known[exact.form_of_body.name] = [_Precedent(dynamic, sizes), *others]
    _names.add(exact.name)
    if len(_known) > _MAX_FORMS:
        _known.popitem(last=False)


class Substitution:
    """The `Resizer` that hands out a list of sizes. Each call that it makes sets a precedent."""

    def __init__(self, sizes: Sequence[Size | int], known: dict[Any, Any]) -> None:
        self._sizes, self._known = iter(sizes), known

    def number(self, value: int) -> Any:
        return next(self._sizes)

    def call(self, call: Call | Access) -> Call | Access:
        sizes = [next(self._sizes) for _ in call.form.sizes]
        if not any(isinstance(size, Size) for size in sizes):
            return call
        if (key := (call.form.name, repr(sizes))) not in self._known:
            self._known[key] = call.resized(Substitution(sizes, self._known))
            if isinstance(call, Call):
                _note(call, self._known[key], sizes)
        return self._known[key]


def follow(name: str, arguments: Arguments, body: Body) -> Call | None:
    if name not in _names:
        return None
    with contextlib.suppress(forms.FixedError, KeyError):
        form = form_of(name, is_deterministic(name), body)
        for precedent in _known[form.name]:
            if sizes := precedent.values(form.sizes):
                call = precedent.dynamic.untraced(arguments, body, *precedent.applied(sizes))
                call.form_of_body = form
                return call
    return None


def learn(call: Call) -> None:
    """Takes a call that had no precedent, and may make one of it.

    Buckets set most precedents. But a call whose result nobody uses is in no graph.
    """
    if not _known:  # No size has been seen to vary.
        return
    # Lowerings and JAX refuse a dynamic size in many ways.
    with tracing(), contextlib.suppress(Exception):
        if len(_traced) > _MAX_FORMS:
            _traced.clear()
        samples = _traced.setdefault(call.form_of_body.name, [])
        if len(samples) == _SAMPLES * _MAX_TRIES:
            return
        samples.append(call.form_of_body.sizes)
        if len(samples) % _SAMPLES == 0:
            variable = functools.cache(Scope(_SAMPLES).variable)
            columns = zip(*samples[-_SAMPLES:], strict=True)
            Substitution([variable(c) if len(set(c)) > 1 else c[0] for c in columns], {}).call(call)
