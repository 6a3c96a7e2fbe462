"""Convolution on CPU, where XLA's own kernel takes from 2 to 30 times as long as ATen's."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering.frontend.registry import Precision, aten
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.ops._common import expand
from torch_xlaplugin._lowering.ops.convolution import Window, convolve, convolve_backward
from torch_xlaplugin._lowering.platforms.cpu import kernels
from torch_xlaplugin._lowering.platforms.cpu.matmul import matmul_by_aten
from torch_xlaplugin._lowering.selection import replaces

_OWN = torch.ops.xlaplugin

# Of all the windows over one input channel. With more, the work is a matrix product's.
_MAX_TAPS = 1024

Shape = tuple[int, ...]


def _output_shape(x: Array, weight: Array, window: Window) -> tuple[int, ...]:
    rank = x.ndim - 2
    stride, padding, dilation = (np.array(expand(values, rank)) for values in window[:3])
    reach = dilation * (np.array(weight.shape[2:]) - 1) + 1
    if window.transposed:
        extra = expand(window.output_padding, rank)
        sizes = (np.array(x.shape[2:]) - 1) * stride - 2 * padding + reach + extra
        return x.shape[0], weight.shape[1] * window.groups, *sizes.tolist()
    sizes = (x.shape[2:] + 2 * padding - reach) // stride + 1
    return x.shape[0], weight.shape[0], *sizes.tolist()


class ByAten(NamedTuple):
    """oneDNN's kernels, by way of ATen."""

    window: Window

    def _by_batch(self, x: Array) -> bool:
        """Threads share out the batch if there is enough of it, and otherwise the channels."""
        return x.shape[0] >= threads.count() or self.window.groups > 1 or self.window.transposed

    def forward(self, x: Array, weight: Array) -> list[Array]:
        like = ShapeDtypeStruct(_output_shape(x, weight, self.window), x.dtype)
        of_x, of_weight, of_y = (0, None, 0) if self._by_batch(x) else (None, 0, 1)
        arguments = [kernels.factor(x, of_x), kernels.factor(weight, of_weight), None, *self.window]
        results = {0: kernels.product(like, of_y)}
        (y,) = kernels.call_aten(aten.convolution.default, arguments, results, like.shape[of_y])
        return [cast(y, x.dtype)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        # One call for each, so that XLA drops a gradient that nobody wants.
        def gradient(position: int, *splits: int | None) -> Array:
            splits = (0, 0, None) if self._by_batch(x) else splits
            operands = list(map(kernels.factor, (grad, x, weight), splits))
            slices = min(o.array.shape[o.split] for o in operands if o.split is not None)
            arguments = [*operands, None, *self.window, [i == position for i in range(3)]]
            results = {position: kernels.product((x, weight)[position], splits[position + 1])}
            op = aten.convolution_backward.default
            return cast(kernels.call_aten(op, arguments, results, slices)[0], x.dtype)

        return [gradient(0, None, 1, 1), gradient(1, 1, None, 0)]


class Depthwise(NamedTuple):
    """csrc/cpu/depthwise.cpp. A sequence is a plane of one row."""

    window: Window

    def _call(
        self, suffix: str, like: Any, split: int | None, *operands: tuple[Array, int | None]
    ) -> Array:
        rank = len(like.shape) - 2
        window = [
            n
            for values, flat in zip(self.window[:3], (1, 0, 1), strict=True)
            for n in [flat] * (2 - rank) + expand(values, rank)
        ]

        def planar(shape: tuple[int, ...]) -> tuple[int, ...]:
            return *shape[:2], *[1] * (2 - rank), *shape[2:]

        arguments = [kernels.operand(x.reshape(planar(x.shape)), dim) for x, dim in operands]
        results = {0: kernels.result(ShapeDtypeStruct(planar(like.shape), like.dtype), split)}
        op = getattr(_OWN, "depthwise" + suffix).default
        (y,) = kernels.call_aten(op, [*arguments, window], results, len(operands[0][0]))
        return cast(y.reshape(like.shape), like.dtype)

    def forward(self, x: Array, weight: Array) -> list[Array]:
        like = ShapeDtypeStruct(_output_shape(x, weight, self.window), x.dtype)
        return [self._call("", like, 0, (x, 0), (weight, None))]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        return [
            self._call("_input_grad", x, 0, (grad, 0), (weight, None)),
            self._call("_weight_grad", weight, None, (grad, 0), (x, 0), (weight, None)),
        ]


class ByMatmul(NamedTuple):
    """One matrix product with the weight as it lies. oneDNN would reorder it at every call.

    The batch goes innermost, so that each tap of the window is a copy of long runs.
    """

    window: Window

    def _taps(self, weight: Array, counts: tuple[int, ...]) -> Iterator[list[tuple[int, int, int]]]:
        """For each tap, the start, stop and step of what it reads of the padded input."""
        stride, _, dilation = (expand(values, len(counts)) for values in self.window[:3])
        for tap in itertools.product(*map(range, weight.shape[2:])):
            spans = zip(tap, dilation, stride, counts, strict=True)
            yield [(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in spans]

    def _columns(self, x: Array, weight: Array, counts: tuple[int, ...]) -> Array:
        """(channels * taps, positions * batch)"""
        edges = [(p, p) for p in expand(self.window.padding, len(counts))]
        padded = jnp.pad(jnp.moveaxis(x, 0, -1), [(0, 0), *edges, (0, 0)])
        taps = [padded[:, *itertools.starmap(slice, tap)] for tap in self._taps(weight, counts)]
        return jnp.stack(taps, 1).reshape(math.prod(weight.shape[1:]), -1)

    def forward(self, x: Array, weight: Array) -> list[Array]:
        batch, channels, *counts = _output_shape(x, weight, self.window)
        y = matmul_by_aten(weight.reshape(channels, -1), self._columns(x, weight, tuple(counts)))
        return [cast(jnp.moveaxis(y.reshape(channels, *counts, batch), -1, 0), x.dtype)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        counts, padding = grad.shape[2:], expand(self.window.padding, x.ndim - 2)
        flat = jnp.moveaxis(grad, 0, -1).reshape(weight.shape[0], -1)
        of_weight = matmul_by_aten(flat, self._columns(x, weight, counts).T, (False, True))
        columns = matmul_by_aten(weight.reshape(len(flat), -1).T, flat, (True, False))
        columns = columns.reshape(x.shape[1], -1, *counts, x.shape[0])

        def returned(index: int, tap: list[tuple[int, int, int]]) -> Array:
            spans = zip(tap, padding, x.shape[2:], strict=True)
            edges = [
                (start - p, size + p - stop, step - 1) for (start, stop, step), p, size in spans
            ]
            return lax.pad(
                columns[:, index], np.zeros((), columns.dtype), [(0, 0, 0), *edges, (0, 0, 0)]
            )

        of_input = sum(itertools.starmap(returned, enumerate(self._taps(weight, counts))))
        return [
            cast(jnp.moveaxis(of_input, -1, 0), x.dtype),
            cast(of_weight.reshape(weight.shape), x.dtype),
        ]


def _depthwise(x: Array, weight: Array, window: Window, shape: Shape) -> Depthwise | None:
    is_light = weight.shape[0] == window.groups or weight.size <= _MAX_TAPS * window.groups
    is_planar = x.ndim <= 4 and widened(x.dtype) == jnp.float32 and not window.transposed
    return Depthwise(window) if weight.shape[1] == 1 and is_light and is_planar else None


def _by_matmul(x: Array, weight: Array, window: Window, shape: Shape) -> ByMatmul | None:
    """With fewer positions than output channels, the weight is larger than its columns."""
    pays = math.prod(shape) // shape[1] <= shape[1]
    is_plain = window.groups == 1 and not window.transposed and math.prod(weight.shape[2:]) <= 27
    return ByMatmul(window) if pays and is_plain else None


def _register(name: str, make: Callable[[Array, Array, Window, Shape], Any]) -> None:
    def method(*operands: Array, window: Window, precision: Precision) -> Any:
        x, weight = operands[-2:]
        suits = x.size and weight.size and jnp.issubdtype(x.dtype, jnp.floating)
        return suits and make(x, weight, window, _output_shape(x, weight, window))

    @replaces(convolve, "cpu", name, when=method)
    def forward(*operands: Array, **how: Any) -> Array:
        return method(*operands, **how).forward(*operands)[0]

    @replaces(convolve_backward, "cpu", name, when=method)
    def backward(*operands: Array, **how: Any) -> list[Array]:
        return method(*operands, **how).backward(*operands)


_register("depthwise_convolution", _depthwise)
_register("convolution_by_matmul", _by_matmul)
_register("aten_convolution", lambda x, weight, window, shape: ByAten(window))
