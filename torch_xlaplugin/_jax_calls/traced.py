"""One trace of a JAX function, and the kernel that runs it.

A function is traced at every call, since nothing short of that sees a change of its closure or of
a global. Traces that compute the same share one kernel, and so one program.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import mlir

from torch_xlaplugin._jax_calls.fingerprint import fingerprint, primitives
from torch_xlaplugin._lowering.higher_order.jax_kernels import Kernel
from torch_xlaplugin._lowering.ir import checks
from torch_xlaplugin._lowering.ir.arrays import to_device
from torch_xlaplugin._lowering.ir.specs import TORCH_DTYPES
from torch_xlaplugin._lowering.numerics import with_each_result_rounded
from torch_xlaplugin._runtime import client

_MAX_FINGERPRINTS = 256

_kernels: dict[Hashable, Kernel] = {}
_uploaded: dict[int, torch.Tensor] = {}  # By the id of a live JAX array, which is immutable.

# Steps are lowered with 64-bit types on, and JAX's lowering rules read that setting. Behind this
# primitive, the function is lowered under the setting that it was traced with.
_sealed = Primitive("call_jax")
_sealed.multiple_results = True
_sealed.def_abstract_eval(lambda *_, function, x64, results: results)


def _lower_sealed(context: Any, *operands: Any, function: Any, x64: bool, results: Any) -> Any:
    with jax.enable_x64(x64):
        return mlir.lower_fun(function)(with_each_result_rounded(context), *operands)


mlir.register_lowering(_sealed, _lower_sealed)


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _stored(value: Any) -> Any:
    """torch has no dtype for random keys, so a tensor holds their bits."""
    return jax.random.key_data(value) if _is_key(value) else value


def _stored_spec(aval: Any) -> ShapeDtypeStruct:
    spec = ShapeDtypeStruct(aval.shape, aval.dtype)
    spec = jax.eval_shape(_stored, spec) if _is_key(aval) else spec
    if spec.dtype not in TORCH_DTYPES:
        raise TypeError(f"call_jax cannot pass an array of {spec.dtype} between JAX and torch.")
    return spec


def _upload(constant: Any) -> torch.Tensor:
    if id(constant) in _uploaded:
        return _uploaded[id(constant)]
    if isinstance(constant, jax.Ref):
        raise TypeError("call_jax needs a pure function, and this one uses a jax.Ref from outside.")
    _stored_spec(constant)
    tensor = to_device(np.asarray(_stored(constant)))
    if isinstance(constant, Array) and not torch.compiler.is_exporting():
        _uploaded[id(constant)] = tensor
        weakref.finalize(constant, _uploaded.pop, id(constant))
    return tensor


def _narrowed(array: Array, spec: ShapeDtypeStruct) -> Array:
    if array.dtype != spec.dtype:
        limits = jnp.iinfo(spec.dtype)
        message = (
            f"got a value of {array.dtype} that does not fit {spec.dtype}, which JAX uses outside "
            "`jax.enable_x64(True)`"
        )
        checks.require((array >= limits.min) & (array <= limits.max), OverflowError, message)
    return array.astype(spec.dtype)


def _refuse_host_calls(jaxpr: Any) -> None:
    for name in primitives(jaxpr):
        if name.endswith("_callback") or name == "debug_print":
            raise NotImplementedError(
                f"call_jax cannot run a function that calls back into Python, as {name} does. "
                "Return the values, and use them as tensors."
            )


def _build(closed: Any, x64: bool) -> Kernel:
    jaxpr, count = closed.jaxpr, len(closed.consts)
    _refuse_host_calls(jaxpr)
    avals = [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]
    operands = list(map(_stored_spec, avals))
    results = list(map(_stored_spec, closed.out_avals))

    def function(*stored: Array) -> list[Array]:
        arrays = [
            jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array
            for array, aval in zip(stored, avals, strict=True)
        ]
        return list(map(_stored, jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])))

    def sealed(arrays: list[Array]) -> list[Array]:
        shaped = tuple(jax.core.ShapedArray(spec.shape, spec.dtype) for spec in results)
        narrowed = map(_narrowed, arrays, operands)
        return _sealed.bind(*narrowed, function=function, x64=x64, results=shaped)

    # What cannot be lowered fails here, at the call, and not with the whole step.
    with jax.enable_x64(x64), jax.default_device(client.device()):
        # JAX keeps a megabyte while the function that it lowered lives, hence the throwaway lambda.
        lowered = jax.jit(lambda *stored: function(*stored), keep_unused=True).lower(*operands)
    return Kernel(lowered.as_text().encode(), sealed, results)


class Traced:
    """`function` takes arrays like `specs`, and gives a list of arrays."""

    def __init__(self, function: Callable[..., list[Array]], specs: Sequence[Any]) -> None:
        self._x64 = jax.enable_x64.value
        # A new lambda keeps JAX from reusing its cached trace of `function`.
        self._closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*specs)
        self.results = self._closed.out_avals
        # The arrays of a closure are operands, so that new values need no new program.
        self._constants = list(map(_upload, self._closed.consts))

    @functools.cached_property
    def kernel(self) -> Kernel:
        key = self._x64, fingerprint(self._closed.jaxpr)
        if (kernel := _kernels.get(key)) is None:
            if len(_kernels) >= _MAX_FINGERPRINTS:
                _kernels.clear()
            kernel = _kernels[key] = _build(self._closed, self._x64)
        return kernel

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.kernel([*self._constants, *tensors])
