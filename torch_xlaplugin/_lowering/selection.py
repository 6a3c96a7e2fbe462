"""Lets a platform replace a piece of portable StableHLO with a form that suits it better.

`ops/` marks such pieces with `@replaceable`, and `platforms/` has what `@replaces` them. A call is
traced once and lowered many times, so the choice waits until a program is lowered.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from torch_xlaplugin._base import settings
from torch_xlaplugin._lowering.ir import sharding

# It takes arrays by position and static settings by keyword, and gives an array or a list of them.
Form = Callable[..., Any]
F = TypeVar("F", bound=Form)


class Target(NamedTuple):
    platform: str  # As JAX names it for lowering.
    capability: int = 0  # A GPU's compute capability, where 86 stands for 8.6.
    is_emulated: bool = False


class Replacement(NamedTuple):
    platform: str
    name: str | None
    form: Form
    when: Callable[..., Any]
    capabilities: Callable[..., range] | None
    stand_in: Form | None


# By JAX's name for a platform, the one that it emulates. Set when the device starts.
emulated: dict[str, Target] = {}

# The names that turn each platform's lowerings off.
NAMES: dict[str, set[str]] = {}
# Released names of lowerings that no longer exist. A script that turns one off has its wish.
_RETIRED = """batch_norm_backward in_place_write int8_matmul joined_parameters layer_norm_backward
pointwise_convolution short_attention small_matmul stored_chains winograd_convolution"""

_portable = ContextVar("portable", default=False)
_retrying = ContextVar("retrying", default=False)
_mesh: ContextVar[Any] = ContextVar("mesh", default=None)
_capability = ContextVar("capability", default=0)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def portable() -> AbstractContextManager[None]:
    """Programs lowered in this block are pure StableHLO: fit to export, shard and analyse."""
    return _setting(_portable, True)


def retrying() -> AbstractContextManager[None]:
    """As `portable`, for a program that has to work with others that are not."""
    return _setting(_retrying, True)


def sharded(
    factors: Sequence[int], batches: Mapping[int, Sequence[int]]
) -> AbstractContextManager[None]:
    """XLA cannot partition a library's kernel, so only pieces with `heads` keep theirs here.

    `batches` has, by its size, the factors that a batch is likely to be split over.
    """
    return _setting(_mesh, (factors, batches))


def lowering_for(device: Any) -> AbstractContextManager[None]:
    """Programs lowered in this block may use what only some GPUs have, if `device` has it."""
    return _setting(_capability, int(getattr(device, "compute_capability", "0").replace(".", "")))


def disabled() -> frozenset[str]:
    known = frozenset().union(*NAMES.values())
    return settings.names("XLA_DISABLE_LOWERINGS", "platform lowering", known, _RETIRED)


def are_fixed(*arrays: Any) -> bool:
    """Only a program that is exported has open sizes, and that needs no platform's own form."""
    return all(isinstance(size, int) for x in arrays for size in x.shape)


class Replaceable:
    def __init__(self, default: Form, heads: Form | None = None) -> None:
        self.default, self.heads = default, heads
        self.replacements: list[Replacement] = []
        functools.update_wrapper(self, default)

    def _suitable(self, operands: Sequence[Any], static: Mapping[str, Any]) -> list[Replacement]:
        fixed = are_fixed(*operands)
        return [each for each in self.replacements if fixed and each.when(*operands, **static)]

    def __call__(self, *operands: Any, **static: Any) -> Any:
        if not self._suitable(operands, static):
            return self.default(*operands, **static)
        like, tree = jax.tree.flatten(
            jax.eval_shape(functools.partial(self.default, **static), *operands)
        )
        results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in like)
        choose = functools.partial(self.choose, **static)
        return jax.tree.unflatten(tree, _choice.bind(*operands, choose=choose, results=results))

    def choose(self, context: Any, **static: Any) -> Form:
        """The form for the operands and the platform of one of JAX's lowering contexts."""
        operands, default = context.avals_in, functools.partial(self.default, **static)
        backend, *others = context.platforms or context.module_context.platforms
        target = emulated.get(backend) or Target(backend, _capability.get())
        is_manual = getattr(context.module_context.axis_context, "manual_axes", None)
        is_split = _mesh.get() and not is_manual
        for each in [] if others else self._suitable(operands, static):
            if each.name is None and each.platform in (target.platform, backend):
                return default if _portable.get() else functools.partial(each.form, **static)
            if each.platform != target.platform:
                continue
            if each.capabilities and target.capability not in each.capabilities(*operands):
                continue
            form = each.stand_in if _retrying.get() else each.form
            form = (each.stand_in or form) if target.is_emulated else form
            if not form or _portable.get() or each.name in disabled():
                continue
            form = functools.partial(form, **static)
            if not is_split:
                return form
            if heads := self.heads and self.heads(*operands, **static):
                return _by_batch_and_head(form, context, *heads)
        return default


def replaceable(default: Form) -> Replaceable:
    return Replaceable(default)


def replaceable_by_heads(heads: Form) -> Callable[[Form], Replaceable]:
    """For work that splits along the first two dimensions of all its arrays.

    `heads` takes the piece's arguments, and gives the most parts for each dimension, or None.
    """
    return functools.partial(Replaceable, heads=heads)


def replaces(
    piece: Replaceable,
    platform: str,
    name: str | None,
    *,
    when: Callable[..., Any] = lambda *_, **__: True,
    capabilities: Callable[..., range] | None = None,
    stand_in: Form | None = None,
) -> Callable[[F], F]:
    """Registers a form that gives the same as `piece`. The first one that applies is used.

    `name` turns it off. One with no name is needed for right values, so every program that
    runs has it, also where this platform only emulates another.
    `when` takes the piece's arguments, and may look at no more than shapes and dtypes.
    `capabilities` takes the operands, and gives the GPUs that can run the form.
    `stand_in` is the same arithmetic with no call of a library. Emulation uses it. So does the
    retry of a failed compile, whose program may hand results to one that has the form itself.
    """

    def register(form: F) -> F:
        piece.replacements.append(Replacement(platform, name, form, when, capabilities, stand_in))
        NAMES.setdefault(platform, set()).update([name] if name else [])
        return form

    return register


def _by_batch_and_head(form: Form, context: Any, batch: int, heads: int) -> Form:
    """Every split gives the same values. One that is not the operands' own costs messages."""
    factors, batches = _mesh.get()
    sizes, preferred = [batch, heads], batches.get(batch, ())
    axes: tuple[list[int], list[int]] = [], []
    for factor in dict.fromkeys([*preferred, *range(len(factors))]):
        dims = (
            dim
            for dim in ((0, 1) if factor in preferred else (1, 0))
            if sizes[dim] % factors[factor] == 0
        )
        if (dim := next(dims, None)) is not None:
            sizes[dim] //= factors[factor]
            axes[dim].append(factor)

    def spec(x: Any) -> Any:
        return sharding.partition_spec(
            tuple(tuple(own) * (n > 1) for own, n in zip(axes, x.shape, strict=False))
        )

    return sharding.on_each_device(
        form, factors, tuple(map(spec, context.avals_in)), list(map(spec, context.avals_out))
    )


def _lower_choice(context: Any, *operands: Any, choose: Callable[[Any], Form], results: Any) -> Any:
    form = choose(context)
    return mlir.lower_fun(lambda *arrays: jax.tree.leaves(form(*arrays)))(context, *operands)


_choice = Primitive("by_platform")
_choice.multiple_results = True
_choice.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_choice, _lower_choice)
