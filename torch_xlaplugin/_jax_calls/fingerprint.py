"""A cheap key for a jaxpr. Equal keys mean equal computations; unequal keys mean nothing."""

import dataclasses
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# Only `call_jaxpr` counts for these primitives. Their other parameters are derivative rules, which
# are new objects at each trace, and do not matter here because a gradient is a jaxpr of its own.
_WITH_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})

# The jaxprs of jitted functions, `jax.numpy`'s among them, are the same objects at each trace.
_nested: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def _of_nested(jaxpr: Any) -> Hashable:
    if jaxpr not in _nested:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        # A frozenset, unlike a tuple, remembers its hash.
        _nested[jaxpr] = frozenset({(fingerprint(inner), _of(getattr(jaxpr, "consts", ())))})
    return _nested[jaxpr]


def _of(value: Any) -> Any:
    if value is None or type(value) in (int, bool, str):
        return type(value), value
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _of_nested(value)
    if isinstance(value, tuple | list):
        return type(value), *map(_of, value)
    if isinstance(value, Mapping):
        return type(value), *((key, _of(item)) for key, item in value.items())
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _of(jax.random.key_data(value))
    if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)  # As bytes, 0.0 is not -0.0, and a NaN is itself.
        return array.dtype, array.shape, array.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), *(_of(getattr(value, f.name)) for f in dataclasses.fields(value))
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def fingerprint(jaxpr: Any) -> Hashable:
    """Covers the types of the jaxpr's constants, and not their values."""
    numbers: dict[int, int] = {}

    def defined(variables: Any) -> Hashable:
        for variable in variables:
            numbers.setdefault(id(variable), len(numbers))
        return tuple(variable.aval for variable in variables)

    def used(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, _of(atom.val)) if isinstance(atom, Literal) else numbers[id(atom)]
            for atom in atoms
        )

    def of_equation(eqn: JaxprEqn) -> Hashable:
        params = eqn.params["call_jaxpr"] if eqn.primitive.name in _WITH_RULES else eqn.params
        return eqn.primitive, _of(params), _of(eqn.ctx), used(eqn.invars), defined(eqn.outvars)

    inputs = defined(jaxpr.constvars), defined(jaxpr.invars)
    return inputs, tuple(map(of_equation, jaxpr.eqns)), used(jaxpr.outvars)


def primitives(jaxpr: Any) -> Iterator[str]:
    """The names of the primitives in the jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            yield from primitives(inner)
