"""Plans a call at a new size without JAX, once its form has been traced with dynamic sizes.

That trace holds for any sizes, so it tells which operands the call reads and what it checks.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xlaplugin._lowering.ir import forms
from torch_xlaplugin._lowering.ir.call import Body, Call, form_of, is_deterministic
from torch_xlaplugin._lowering.ir.sizes import Size
from torch_xlaplugin._lowering.ir.specs import Arguments

_MAX_FORMS = 1 << 11
_MAX_OF_A_FORM = 64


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


def note(exact: Call, dynamic: Call, sizes: Sequence[Size | int]) -> None:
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
