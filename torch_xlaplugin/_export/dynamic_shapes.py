"""Lowers an exported graph with dynamic shapes straight to JAX.

The recorder needs concrete sizes and strides, so it is bypassed: each lowering is called with JAX's
symbolic sizes. Views are plain values here, since a functional graph never writes through one.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from torch_xlaplugin._export.interpreter import UnexportableError, unexportable
from torch_xlaplugin._export.sizes import Sizes
from torch_xlaplugin._lowering.frontend import handwritten, schemas
from torch_xlaplugin._lowering.frontend.registry import DECOMPOSITIONS, LOWERINGS, aten
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.call import Values, derived_seed, fit
from torch_xlaplugin._lowering.ir.rounding import rounded
from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES, Layout, Number, Operand, map_leaves

_BATCH_NORM = aten._native_batch_norm_legit_functional.default
_RESIZES = re.compile(r"aten::_?upsample_(nearest|nearest_exact|\w*linear|bicubic)\dd(\.vec)?")
_OF_FLOATS: dict[str, Any] = {"sym_float": jnp.asarray, "sym_sqrt": jnp.sqrt, "_sym_sqrt": jnp.sqrt}


@dataclass
class _Float:
    """A Python float that is computed from dynamic sizes, such as a scale factor."""

    value: Array


def _start(x: Array, dim: int, index: Any) -> Any:
    index = index or 0
    return jax.core.max_dim(index + x.shape[dim], 0) if index < 0 else index


def _slice(out: Any, x: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    start, count = _start(x, dim, start), out.shape[dim]
    return lax.slice_in_dim(x, start, start + (count - 1) * step + 1, step, dim % x.ndim)


def _select(out: Any, x: Array, dim: int, index: Any) -> Array:
    return lax.dynamic_index_in_dim(x, _start(x, dim, index), dim % x.ndim, False)


def _split(out: Any, x: Array, sizes: Any, dim: int) -> list[Array]:
    return list(lax.split(x, [part.shape[dim] for part in out], dim % x.ndim))


def _slice_scatter(
    out: Any, x: Array, part: Array, dim: int, start: Any, end: Any, step: int
) -> Array:
    places = _start(x, dim, start) + step * jnp.arange(part.shape[dim])
    return x.at[(*[slice(None)] * (dim % x.ndim), places)].set(part.astype(x.dtype))


# Views, copies and allocations, which the recorder handles elsewhere and so have no lowerings. Each
# takes its result's layout first. What it returns is then cast and broadcast to that layout.
_PLAIN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        (aten.view.default, aten._unsafe_view.default, aten.unsqueeze, aten.squeeze),
        lambda out, x, *_: lax.reshape(x, out.shape),
    ),
    **dict.fromkeys(
        (aten.alias, aten.clone, aten.detach, aten.expand, aten._to_copy, aten.lift_fresh_copy),
        lambda out, x, *_: x,
    ),
    **dict.fromkeys((aten.empty, aten.empty_strided, aten.empty_like), lambda *_: 0),
    aten.copy: lambda out, x, source, *_: source,
    aten.permute: lambda out, x, dims: jnp.transpose(x, dims),
    aten.slice: _slice,
    aten.select: _select,
    aten.split_with_sizes: _split,
    aten.slice_scatter: _slice_scatter,
    aten.select_scatter: lambda out, x, part, dim, index: _slice_scatter(
        out, x, jnp.expand_dims(part, dim), dim, index, None, 1
    ),
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table that decomposes a graph into the operators that `Emitter` can lower."""
    table = torch.export.default_decompositions().materialize() | DECOMPOSITIONS
    # Our lowerings of these compute their source indices from static sizes.
    resizing = {op for op in decomposition_table if _RESIZES.fullmatch(op.name())}
    table |= {op: decomposition_table[op] for op in (_BATCH_NORM, *resizing)}
    kept = LOWERINGS.keys() - resizing | {
        aten.copy.default,
        aten.select_scatter.default,
        aten.slice_scatter.default,
    }
    return {op: table[op] for op in table.keys() - kept}


class Emitter(fx.Interpreter):
    """Interprets an FX graph on JAX arrays and symbolic sizes, and collects its checks."""

    def __init__(self, module: fx.GraphModule, sizes: Sizes, seed: Array) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._sizes, self._seed, self._draws = sizes, seed, itertools.count()
        self.checks: list[tuple[checks.Check, Array]] = []

    def _layout(self, traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return traced
        shape = tuple(map(self._sizes.for_jax, traced.shape))
        return Layout(shape, (0,) * len(shape), traced.dtype)

    def _lowered(self, op: OpOverload, arguments: Sequence[Any], layouts: list[Any]) -> list[Any]:
        lowering, operands, scalars = LOWERINGS[op], [], []

        def describe(item: Any, is_slot: bool) -> Any:
            if isinstance(item, Array):
                operands.append(item)
                dtype = TORCH_DTYPES[item.dtype]
                return Operand(item.shape, (0,) * item.ndim, dtype, len(operands) - 1)
            if is_slot and isinstance(item, _Float):
                scalars.append(item.value)
                return Number(len(scalars) - 1, 1.0, 1.0)
            if is_slot and jax.export.is_symbolic_dim(item):
                scalars.append(jnp.asarray(item))
                return Number(len(scalars) - 1, 1, 1)
            if is_slot and isinstance(item, int | float | complex):
                return Number(None, item, item)
            return item

        slots = handwritten.slot_names(lowering)
        described = [
            map_leaves(lambda item, name=name: describe(item, name in slots), value)  # type: ignore[misc]
            for name, value in schemas.named(op, arguments).items()
        ]
        seed = derived_seed(self._seed, next(self._draws))
        body = handwritten.body(lowering, described, layouts)
        with checks.collecting() as found:
            returns, writes, arrays = body(Values(operands, scalars, seed))
        if writes:
            raise NotImplementedError("it changes its arguments")
        self.checks += [(c._replace(message=f"{op._schema.name} {c.message}"), f) for c, f in found]
        remaining = iter(arrays)
        return map_leaves(
            lambda x: rounded(fit(next(remaining), x)) if isinstance(x, Layout) else x, returns
        )

    def _call(self, node: fx.Node) -> Any:
        op, traced = node.target, node.meta.get("val")
        if isinstance(traced, torch.SymInt | int):
            return self._sizes.for_jax(traced)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if isinstance(traced, torch.SymFloat):
            numbers = (
                x.value if isinstance(x, _Float) else jnp.asarray(x, jnp.float64) for x in args
            )
            return _Float(_OF_FLOATS.get(getattr(op, "__name__", ""), op)(*numbers))
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default:
            return None
        if not isinstance(op, OpOverload):
            raise NotImplementedError("it takes only fixed shapes")
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        arguments = [given.get(a.name, a.default_value) for a in op._schema.arguments]
        layouts = map_leaves(self._layout, schemas.as_returns(op, traced))
        if plain := _PLAIN.get(op) or _PLAIN.get(op.overloadpacket):
            result = plain(layouts[0], *arguments)
            if isinstance(result, list):
                return list(map(fit, result, layouts[0]))
            return fit(result, layouts[0])
        if op not in LOWERINGS:
            raise NotImplementedError("it takes only fixed shapes")
        results = self._lowered(op, arguments, layouts)
        return results[0] if len(results) == 1 else results

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        try:
            return self._call(node)
        except Exception as error:
            advice = "Fix the shapes with StableHLOExportOptions(override_tracing_arguments=...)."
            raise UnexportableError(f"{unexportable(node, error)} {advice}") from error
