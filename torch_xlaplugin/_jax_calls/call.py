"""The arguments and results of `call_jax`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlaplugin._jax_calls import gradients
from torch_xlaplugin._lowering.ir.specs import JAX_DTYPES

_RESULTS = (Array, np.ndarray, np.generic, int, float, complex)


def _where(path: Sequence[Any]) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))


def _on_device(path: Sequence[Any], tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type == "xla":
        return tensor
    if tensor.is_cpu and not tensor.ndim:
        return tensor.to("xla")
    raise RuntimeError(
        f"call_jax takes xla tensors, but {_where(path)} is on {tensor.device}. "
        'Move it with .to("xla").'
    )


def _spec(path: Sequence[Any], tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    if tensor.dtype not in JAX_DTYPES:
        raise TypeError(f"call_jax got {_where(path)} in {tensor.dtype}, which JAX lacks.")
    if not all(isinstance(size, int) for size in tensor.shape):
        raise NotImplementedError(f"call_jax needs fixed shapes, but {_where(path)} is dynamic.")
    dtype = jax.dtypes.canonicalize_dtype(JAX_DTYPES[tensor.dtype])
    # Narrowing an integer is checked for overflow. Narrowing a float would silently lose precision.
    if dtype != JAX_DTYPES[tensor.dtype] and jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"call_jax got {_where(path)} in {tensor.dtype}, but JAX's 64-bit types are off. "
            "Convert the tensor, or make the call inside `with jax.enable_x64(True):`."
        )
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


@torch.compiler.disable
def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Any:
    """Records `jax_func(*args, **kwargs)` in the step, with gradients.

    The function gets a JAX array for each xla tensor, at any depth of `args` and `kwargs`, and its
    arrays come back as xla tensors. It must be one that `jax.jit` can trace. Errors call it `name`.
    """
    if not callable(jax_func):
        raise TypeError(f"call_jax takes a function first, but got {type(jax_func).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"call_jax takes the arguments as a tuple, but got {type(args).__name__}. "
            "Write call_jax(function, (x, y))."
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"call_jax takes the keyword arguments as a dict, but got {type(kwargs).__name__}."
        )
    label = name or getattr(jax_func, "__name__", type(jax_func).__name__)
    structure: Any
    found, structure = jax.tree.flatten_with_path((tuple(args), dict(kwargs or {})))
    located = [(path, leaf) for path, leaf in found if isinstance(leaf, torch.Tensor)]
    specs = [_spec(*pair) for pair in located]
    tensors = [_on_device(*pair) for pair in located]
    returned: list[Any] = []

    def function(*arrays: Array) -> list[Array]:
        remaining = iter(arrays)

        def converted(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return next(remaining)
            return JAX_DTYPES.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

        positional, named = structure.unflatten([converted(leaf) for _, leaf in found])
        try:
            results, layout = jax.tree.flatten_with_path(jax_func(*positional, **named))
        except TypeError as error:
            if re.search(r"\b(Tensor|Parameter)\b", str(error)):
                error.add_note(
                    "call_jax converts only the tensors in args and kwargs: pass this one there."
                )
            raise
        for path, result in results:
            if not isinstance(result, _RESULTS):
                raise TypeError(
                    f"A function given to call_jax must return JAX arrays, but {label} returned "
                    f"{type(result).__name__} as result{jax.tree_util.keystr(path)}."
                )
        returned.append(layout)
        return [jnp.asarray(result) for _, result in results]

    outputs = gradients.apply(function, label, tensors, specs)
    return returned[-1].unflatten(outputs)
