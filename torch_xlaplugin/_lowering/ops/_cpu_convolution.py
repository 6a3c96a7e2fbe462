"""Convolution on CPU, where XLA's own kernel takes from 2 to 30 times as long as ATen's."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct, lax

from torch_xlaplugin._base import threads
from torch_xlaplugin._lowering import native
from torch_xlaplugin._lowering.ops._common import expand
from torch_xlaplugin._lowering.ops.products import product_by_aten
from torch_xlaplugin._lowering.registry import aten
from torch_xlaplugin._lowering.specs import cast, widened

_OWN = torch.ops.xlaplugin

# Of one image. With fewer, its product is too narrow.
_MIN_POSITIONS = 64
# Of all the windows over one input channel. With more, the work is a matrix product's.
_MAX_TAPS = 1024
_MIN_CHANNELS = 8
_MIN_TILES = 16
_MAX_SMALL_PLANE = 256


class Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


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
        arguments = [native.factor(x, of_x), native.factor(weight, of_weight), None, *self.window]
        results = {0: native.product(like, of_y)}
        (y,) = native.call_aten(aten.convolution.default, arguments, results, like.shape[of_y])
        return [cast(y, x.dtype)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        # One call for each, so that XLA drops a gradient that nobody wants.
        def gradient(position: int, *splits: int | None) -> Array:
            splits = (0, 0, None) if self._by_batch(x) else splits
            operands = list(map(native.factor, (grad, x, weight), splits))
            slices = min(o.array.shape[o.split] for o in operands if o.split is not None)
            arguments = [*operands, None, *self.window, [i == position for i in range(3)]]
            results = {position: native.product((x, weight)[position], splits[position + 1])}
            op = aten.convolution_backward.default
            return cast(native.call_aten(op, arguments, results, slices)[0], x.dtype)

        return [gradient(0, None, 1, 1), gradient(1, 1, None, 0)]


class Winograd(NamedTuple):
    """csrc/kernels/winograd.cpp. Threads share out the images or the filters, whichever is more."""

    padding: list[int]

    def _by_batch(self, x: Array, weight: Array) -> bool:
        return len(x) >= threads.count() and x.size > weight.size

    def _convolve(self, x: Array, weight: Array, transposed: bool) -> Array:
        window = Window([1, 1], self.padding, [1, 1], transposed, [0, 0], 1)
        like = ShapeDtypeStruct(_output_shape(x, weight, window), x.dtype)
        of_x, of_weight, of_y = (
            (0, None, 0) if self._by_batch(x, weight) else (None, int(transposed), 1)
        )
        operands = native.operand(x, of_x), native.operand(weight, of_weight)
        (y,) = native.call_aten(
            _OWN.winograd.default,
            [*operands, self.padding, transposed],
            {0: native.result(like, of_y)},
            min(like.shape[of_y], threads.count()),
        )
        return cast(y, x.dtype)

    def forward(self, x: Array, weight: Array) -> list[Array]:
        return [self._convolve(x, weight, False)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        of_grad, of_x, of_weight = (0, 0, None) if self._by_batch(x, weight) else (1, None, 0)
        (total,) = native.call_aten(
            _OWN.winograd_weight_grad.default,
            [native.operand(grad, of_grad), native.operand(x, of_x), self.padding],
            {0: native.result(weight, of_weight)},
            min(grad.shape[of_grad], threads.count()),
        )
        return [self._convolve(grad, weight, True), cast(total, x.dtype)]


def _suits_winograd(x: Array, weight: Array, window: Window, shape: tuple[int, ...]) -> bool:
    """Tiles that hang over the edge are wasted, and few tiles do not pay for the weight's terms."""
    is_plain = window.groups == 1 and not window.transposed and weight.shape[2:] == (3, 3)
    if not is_plain or {*window.stride, *window.dilation} != {1} or max(window.padding) > 2:
        return False
    tiles = len(x) * math.prod((size + 1) // 2 for size in shape[2:])
    return (
        native.for_products(x.dtype) == jnp.float32
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and min(shape[2:]) > 1
        and tiles >= _MIN_TILES
    )


class Depthwise(NamedTuple):
    """csrc/kernels/depthwise.cpp or channelwise.cpp. A sequence is a plane of one row."""

    window: Window
    kernel: str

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

        arguments = [native.operand(x.reshape(planar(x.shape)), dim) for x, dim in operands]
        results = {0: native.result(ShapeDtypeStruct(planar(like.shape), like.dtype), split)}
        op = getattr(_OWN, self.kernel + suffix).default
        (y,) = native.call_aten(op, [*arguments, window], results, len(operands[0][0]))
        return cast(y.reshape(like.shape), like.dtype)

    def forward(self, x: Array, weight: Array) -> list[Array]:
        like = ShapeDtypeStruct(_output_shape(x, weight, self.window), x.dtype)
        return [self._call("", like, 0, (x, 0), (weight, None))]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        return [
            self._call("_input_grad", x, 0, (grad, 0), (weight, None)),
            self._call("_weight_grad", weight, None, (grad, 0), (x, 0), (weight, None)),
        ]


class Pointwise:
    """A window of one position is a product for each image, with nothing reordered."""

    def _times(self, matrix: Array, x: Array) -> Array:
        flat = x.reshape(*x.shape[:2], -1)
        like = ShapeDtypeStruct((len(x), len(matrix), flat.shape[2]), x.dtype)
        operands = [native.factor(matrix), native.factor(flat, 0)]
        (y,) = native.call_aten(aten.matmul.out, operands, {0: native.product(like, 0)}, len(x))
        return cast(y.reshape(len(x), -1, *x.shape[2:]), x.dtype)

    def forward(self, x: Array, weight: Array) -> list[Array]:
        return [self._times(weight.reshape(weight.shape[:2]), x)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        left, right = (v.reshape(*v.shape[:2], -1) for v in (grad, x))
        matrix = weight.reshape(weight.shape[:2])
        # In float32, since it adds the images one by one. With a beta of 0 the weight is unread.
        operands = (
            native.operand(matrix),
            native.operand(left, 0),
            native.operand(right.mT, 0, (0, 2, 1)),
        )
        (total,) = native.call_aten(
            aten.addbmm.default, [*operands, 0, 1], {0: native.result(matrix)}, len(x)
        )
        return [self._times(matrix.T, grad), cast(total.reshape(weight.shape), x.dtype)]


class ByProduct(NamedTuple):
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
        y = product_by_aten(weight.reshape(channels, -1), self._columns(x, weight, tuple(counts)))
        return [cast(jnp.moveaxis(y.reshape(channels, *counts, batch), -1, 0), x.dtype)]

    def backward(self, grad: Array, x: Array, weight: Array) -> list[Array]:
        counts, padding = grad.shape[2:], expand(self.window.padding, x.ndim - 2)
        flat = jnp.moveaxis(grad, 0, -1).reshape(weight.shape[0], -1)
        of_weight = product_by_aten(flat, self._columns(x, weight, counts).T, (False, True))
        columns = product_by_aten(weight.reshape(len(flat), -1).T, flat, (True, False))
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


def cpu_form(
    x: Array, weight: Array, window: Window
) -> ByAten | ByProduct | Depthwise | Pointwise | Winograd | None:
    if not (
        native.are_fixed(x, weight)
        and x.size
        and weight.size
        and jnp.issubdtype(x.dtype, jnp.floating)
    ):
        return None
    shape = _output_shape(x, weight, window)
    positions = math.prod(shape) // shape[1]
    plain = window.groups == 1 and not window.transposed and math.prod(weight.shape[2:]) <= 27
    is_by_batch = len(x) >= threads.count() and not window.transposed
    is_light = len(weight) == window.groups or weight.size <= _MAX_TAPS * window.groups
    is_planar = x.ndim <= 4 and widened(x.dtype) == jnp.float32 and not window.transposed
    if weight.shape[1] == 1 and is_light and is_planar:
        are_small = (
            _MIN_CHANNELS <= len(weight) == window.groups
            and math.prod(shape[2:]) <= _MAX_SMALL_PLANE
        )
        return Depthwise(window, "channelwise" if are_small else "depthwise")
    if _suits_winograd(x, weight, window, shape):
        return Winograd(expand(window.padding, 2))
    # With fewer positions than output channels, the weight is larger than its columns.
    if plain and positions <= shape[1]:
        return ByProduct(window)
    is_pointwise = plain and {*weight.shape[2:], *window.stride} == {1} and not any(window.padding)
    if is_pointwise and is_by_batch and math.prod(shape[2:]) >= _MIN_POSITIONS:
        return Pointwise()
    return ByAten(window)
