"""A traced JAX function as a node of autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array

from torch_xlaplugin._jax_calls.traced import Traced

Function = Callable[..., list[Array]]


class _Passes(NamedTuple):
    forward: Traced  # Returns the function's `visible` results, then the residuals.
    visible: int
    # Takes the residuals, then a gradient for each `inexact` result. Or else why JAX has none.
    backward: Traced | Exception | None = None
    inexact: Sequence[int] = ()


def _with_gradient(function: Function, specs: Sequence[Any], wanted: Sequence[int]) -> _Passes:
    """Traces the backward pass too, now, while closures still hold what the forward pass saw."""
    inexact: list[int] = []
    structures: list[Any] = []

    def forward(*arrays: Array) -> list[Array]:
        def of_wanted(*chosen: Array) -> tuple[list[Array], list[Array]]:
            given = dict(zip(wanted, chosen, strict=True))
            results = function(*(given.get(index, array) for index, array in enumerate(arrays)))
            inexact[:] = (i for i, r in enumerate(results) if jnp.issubdtype(r.dtype, jnp.inexact))
            return [results[index] for index in inexact], results

        _, pullback, results = jax.vjp(of_wanted, *(arrays[i] for i in wanted), has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return [*results, *residuals]

    first = Traced(forward, specs)
    (structure,) = structures
    count = len(first.results) - structure.num_leaves

    def backward(*arrays: Array) -> list[Array]:
        pullback = structure.unflatten(arrays[: structure.num_leaves])
        # torch's complex gradients are the conjugates of JAX's.
        found = pullback([_conjugate(array) for array in arrays[structure.num_leaves :]])
        return list(map(_conjugate, found))

    second = Traced(backward, [*first.results[count:], *(first.results[i] for i in inexact)])
    return _Passes(first, count, second, inexact)


def _conjugate(array: Array) -> Array:
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _trace(function: Function, specs: Sequence[Any], wanted: Sequence[int]) -> _Passes:
    failure = None
    if wanted:
        try:
            return _with_gradient(function, specs, wanted)
        except Exception as error:
            # If the function itself is at fault, the plain trace below raises. If it merely has no
            # gradient, the error is raised by `backward`.
            failure = error
    plain = Traced(function, specs)
    return _Passes(plain, len(plain.results), failure)


class CallJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, name: str, *tensors: torch.Tensor) -> Any:
        results = passes.forward(tensors)
        ctx.backward_pass, ctx.inexact, ctx.label = passes.backward, passes.inexact, name
        ctx.save_for_backward(*results[passes.visible :])
        return tuple(results[: passes.visible])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if isinstance(ctx.backward_pass, Exception):
            raise RuntimeError(
                f"JAX cannot differentiate {ctx.label}, which was given to call_jax. Define its "
                f"gradient with jax.custom_vjp, or detach its arguments. {ctx.backward_pass}"
            ) from ctx.backward_pass
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"call_jax gives only first derivatives, so create_graph=True cannot pass through "
                f"{ctx.label}. Take the inner derivative inside the function, with jax.grad."
            )
        found = iter(ctx.backward_pass([*ctx.saved_tensors, *(gradients[i] for i in ctx.inexact)]))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def apply(
    function: Function, name: str, tensors: Sequence[torch.Tensor], specs: Sequence[Any]
) -> Sequence[torch.Tensor]:
    """`function(*arrays)` for the arrays of `tensors`, which JAX is to see as `specs`."""
    recording = torch.is_grad_enabled()
    wanted = [index for index, tensor in enumerate(tensors) if recording and tensor.requires_grad]
    return CallJax.apply(_trace(function, specs, wanted), name, *tensors)
