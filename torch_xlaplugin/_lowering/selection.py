"""Lets a platform replace a function of portable StableHLO with a lowering that suits it better.

`ops/` marks such functions with `@replaceable`, and `platforms/` has what `@replaces` them. A call
is traced once and lowered many times, so the choice waits until a program is lowered.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from torch_xlaplugin._base import settings
from torch_xlaplugin._lowering.ir import sharding
from torch_xlaplugin._lowering.ir.sizes import are_dynamic

# It takes arrays by position and static settings by keyword, and gives an array or a list of them.
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Target(NamedTuple):
    platform: str  # As JAX names it for lowering.
    capability: int = 0  # A GPU's compute capability, where 86 stands for 8.6.
    is_emulated: bool = False


class Replacement(NamedTuple):
    platform: str
    name: str | None
    function: Function
    when: Callable[..., Any]
    capabilities: Callable[..., range] | None
    stand_in: Function | None


# Maps a real platform, by JAX's name, to the target that it emulates. Set when the device starts.
emulated: dict[str, Target] = {}

# The names that turn each platform's lowerings off.
NAMES: dict[str, set[str]] = {}
# Released names of lowerings that no longer exist. A script may still turn them off.
_RETIRED = """batch_norm_backward in_place_write int8_matmul layer_norm_backward
short_attention winograd_convolution"""

_portable = ContextVar("portable", default=False)
_retrying = ContextVar("retrying", default=False)
_mesh: ContextVar[Any] = ContextVar("mesh", default=None)
_NO_DEVICE = Target("")
_device = ContextVar("device", default=_NO_DEVICE)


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
    """Like `portable`, but uses stand-ins, since the program exchanges results with other ones."""
    return _setting(_retrying, True)


def sharded(
    factors: Sequence[int], batches: Mapping[int, Sequence[int]]
) -> AbstractContextManager[None]:
    """XLA cannot partition a library's kernel, so only functions with `heads` use one here.

    `batches` maps a batch size to the mesh factors that such a batch is likely to be split over.
    """
    return _setting(_mesh, (factors, batches))


def lowering_for(device: Any) -> AbstractContextManager[None]:
    """Programs lowered in this block may use what only some GPUs have, if `device` has it."""
    capability = int(getattr(device, "compute_capability", "0").replace(".", ""))
    return _setting(_device, Target(device.platform, capability))


def disabled() -> frozenset[str]:
    known = frozenset().union(*NAMES.values())
    return settings.names("XLA_DISABLE_LOWERINGS", "platform lowering", known, _RETIRED)


def are_fixed(*arrays: Any) -> bool:
    """Whether all shapes are static, unlike those of an export or of a graph before padding."""
    return all(isinstance(size, int) for x in arrays for size in x.shape)


class Replaceable:
    def __init__(self, default: Function, heads: Function | None = None) -> None:
        self.default, self.heads = default, heads
        self.shapes = default  # Gives results of the same shapes and dtypes.
        self.replacements: list[Replacement] = []
        functools.update_wrapper(self, default)

    def _suitable(self, operands: Sequence[Any], static: Mapping[str, Any]) -> list[Replacement]:
        fixed = are_fixed(*operands)
        return [each for each in self.replacements if fixed and each.when(*operands, **static)]

    def __call__(self, *operands: Any, **static: Any) -> Any:
        # With dynamic sizes, the choice waits until `dynamic/kernels.py` has padded the operands.
        if not (self._suitable(operands, static) or are_dynamic(*operands)):
            return self.default(*operands, **static)
        like, tree = jax.tree.flatten(
            jax.eval_shape(functools.partial(self.shapes, **static), *operands)
        )
        results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in like)
        choose = functools.partial(self.choose, **static)
        return jax.tree.unflatten(tree, _choice.bind(*operands, choose=choose, results=results))

    def choose(self, context: Any, **static: Any) -> Function:
        """The implementation for the operands and the platform of a JAX lowering context."""
        backend, *others = context.platforms or context.module_context.platforms
        is_manual = getattr(context.module_context.axis_context, "manual_axes", None)
        split = context if _mesh.get() and not is_manual else None
        return self._first(context.avals_in, static, "" if others else backend, split)

    def choose_early(self, operands: Sequence[Any], **static: Any) -> Function:
        """The same while a program is traced under `lowering_for`. With SPMD, it is the default."""
        return self._first(operands, static, "" if _mesh.get() else _device.get().platform, None)

    def _first(
        self, operands: Sequence[Any], static: Mapping[str, Any], backend: str, split: Any
    ) -> Function:
        """`split` is the lowering context, if XLA will partition the call."""
        default = functools.partial(self.default, **static)
        target = emulated.get(backend) or Target(backend, _device.get().capability)
        for each in self._suitable(operands, static):
            if each.name is None and each.platform in (target.platform, backend):
                return default if _portable.get() else functools.partial(each.function, **static)
            if each.platform != target.platform:
                continue
            if each.capabilities and target.capability not in each.capabilities(*operands):
                continue
            function = each.stand_in if _retrying.get() else each.function
            function = (each.stand_in or function) if target.is_emulated else function
            if not function or _portable.get() or each.name in disabled():
                continue
            function = functools.partial(function, **static)
            if not split:
                return function
            if heads := self.heads and self.heads(*operands, **static):
                return _by_batch_and_head(function, split, *heads)
        return default


replaceable = Replaceable  # As a decorator.


def replaceable_by_heads(heads: Function) -> Callable[[Function], Replaceable]:
    """For work that splits along the first two dimensions of all its arrays.

    `heads` takes the function's arguments, and gives each dimension's maximum of shards, or None.
    """
    return functools.partial(Replaceable, heads=heads)


def replaces(
    original: Replaceable,
    platform: str,
    name: str | None,
    *,
    when: Callable[..., Any] = lambda *_, **__: True,
    capabilities: Callable[..., range] | None = None,
    stand_in: Function | None = None,
) -> Callable[[F], F]:
    """Registers a platform lowering of `original`. The first one that applies is used.

    `name` turns it off. A lowering with no name is needed for correct values, so every program
    that runs has it, even where this platform only emulates another.
    `when` takes the arguments of `original`, and may look only at shapes and dtypes.
    `capabilities` takes the operands, and gives the compute capabilities that can run the lowering.
    `stand_in` is the same arithmetic with no call of a library. Emulation uses it. So does the
    retry of a failed compile, whose program may hand results to one that calls the library.
    """

    def register(function: F) -> F:
        entry = Replacement(platform, name, function, when, capabilities, stand_in)
        original.replacements.append(entry)
        NAMES.setdefault(platform, set()).update([name] if name else [])
        return function

    return register


def _by_batch_and_head(function: Function, context: Any, batch: int, heads: int) -> Function:
    """Runs `function` on each shard. A split unlike the operands' own only costs communication."""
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
        function, factors, tuple(map(spec, context.avals_in)), list(map(spec, context.avals_out))
    )


def call_of(eqn: JaxprEqn) -> tuple[Replaceable, dict[str, Any]]:
    """The function that an equation of "by_platform" calls, and its static settings."""
    return eqn.params["choose"].func.__self__, eqn.params["choose"].keywords


def _lower_choice(
    context: Any, *operands: Any, choose: Callable[[Any], Function], results: Any
) -> Any:
    function = choose(context)
    return mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))(context, *operands)


_choice = Primitive("by_platform")
_choice.multiple_results = True
_choice.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_choice, _lower_choice)
