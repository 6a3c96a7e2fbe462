"""Discrete Fourier transforms. `torch.fft` and `stft` come down to these three."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_xlaplugin._lowering.frontend.registry import aten, infers, lowers

# XLA transforms at most this many axes in one call.
_MAX_AXES = 3


def _scaled(y: Array, sizes: Sequence[int], normalization: int) -> Array:
    """`normalization` is 0 for none, 1 to divide by the root of the size, and 2 by the size."""
    return y * math.prod(sizes) ** (-normalization / 2) if normalization else y


def _transform(x: Array, dims: list[int], forward: bool) -> Array:
    for first in range(0, len(dims), _MAX_AXES):
        axes = dims[first : first + _MAX_AXES]
        x = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return x


@lowers(aten._fft_c2c)
def complex_to_complex(x: Array, dims: list[int], normalization: int, forward: bool) -> Array:
    return _scaled(_transform(x, dims, forward), [x.shape[d] for d in dims], normalization)


@lowers(aten._fft_r2c, promote="widen")
def real_to_complex(x: Array, dims: list[int], normalization: int, onesided: bool) -> Array:
    if onesided:
        y = _transform(jnp.fft.rfft(x, axis=dims[-1]), dims[:-1], True)
    else:
        y = _transform(x, dims, True)
    return _scaled(y, [x.shape[d] for d in dims], normalization)


@lowers(aten._fft_c2r)
def complex_to_real(x: Array, dims: list[int], normalization: int, size: int) -> Array:
    y = jnp.fft.irfft(_transform(x, dims[:-1], False), size, dims[-1], norm="forward")
    return _scaled(y, [y.shape[d] for d in dims], normalization)


# Meta permutes the strides of some results that the CPU leaves contiguous.
for _op in (aten._fft_c2c, aten._fft_r2c, aten._fft_c2r):
    infers(_op)(lambda *arguments, op=_op: op(*arguments).contiguous())
