"""torch_xla's loops. Each records its body once, whatever the number of turns."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from functorch.compile import default_partition
from torch import nn
from torch.utils import _pytree as pytree

from torch_xlaplugin._lowering.higher_order import control_flow, scanning
from torch_xlaplugin._lowering.higher_order.scanning import Scan

_MAX_TRACES = 64


def _on_device(tensors: Iterable[Any]) -> bool:
    return all(isinstance(x, torch.Tensor) and x.device.type == "xla" for x in tensors)


def _warn(name: str, error: Exception) -> None:
    reason = str(error).partition("\n")[0].rstrip(".")
    warnings.warn(
        f"{name} has recorded every turn of its function by itself: {reason}.", stacklevel=2
    )


class _Flat:
    """`fn(carry, x)` on the leaves of its arguments and results."""

    def __init__(self, fn: Callable[[Any, Any], Any], init: Any, xs: Any) -> None:
        self._fn = fn
        self.carry, self._of_carry = pytree.tree_flatten(init)
        self.xs, self._of_xs = pytree.tree_flatten(xs)

    def __call__(self, carry: Sequence[Any], row: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        # The function may change its carry in place, and that may be an earlier turn's `y` too.
        carry = pytree.tree_map_only(torch.Tensor, torch.clone, list(carry))
        new, y = self._fn(self._of_carry.unflatten(carry), self._of_xs.unflatten(row))
        leaves, structure = pytree.tree_flatten(new)
        if structure != self._of_carry:
            raise ValueError(
                f"The function was given {self._of_carry} to carry, but gave {structure}"
            )
        self._ys, self._of_ys = pytree.tree_flatten(y)
        ys, self._ys = self._ys, [y is not None for y in self._ys]
        return leaves, [y for y in ys if y is not None]

    def results(self, carry: Sequence[Any], ys: Sequence[Any]) -> tuple[Any, Any]:
        remaining = iter(ys)
        leaves = [next(remaining) if is_given else None for is_given in self._ys]
        return self._of_carry.unflatten(carry), self._of_ys.unflatten(leaves)


def _repeat(name: str, flat: _Flat, count: int, recomputes: bool = False) -> tuple[Any, Any]:
    failure = None
    if _on_device([*flat.carry, *flat.xs]):
        try:
            loop = Scan(flat, flat.carry, flat.xs, count, recomputes)
        except Exception as error:
            failure = error
        else:
            return flat.results(*loop(flat.carry, flat.xs))
    carry, rows, made = flat.carry, [x.unbind() for x in flat.xs], []
    for turn in range(count):
        carry, ys = flat(carry, [row[turn] for row in rows])
        made.append(ys)
    if failure:  # Only now, since an error of the function's own has been raised again.
        _warn(name, failure)
    return flat.results(carry, list(map(torch.stack, zip(*made, strict=True))))


def _length(name: str, xs: Sequence[Any]) -> int:
    lengths = {len(x) if isinstance(x, torch.Tensor) and x.ndim else 0 for x in xs}
    if len(lengths) != 1 or 0 in lengths:
        found = [tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__ for x in xs]
        raise ValueError(f"{name} needs tensors of one length, at least 1, but got {found}.")
    return lengths.pop()


@torch.compiler.disable
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = default_partition,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` on each row of `xs`. Gives the last carry, and all `y`s.

    All of these may be nested. With any other `partition_fn` than the default, backward keeps only
    the carries and computes the rest again. `is_fn_pure` has no effect.
    """
    flat = _Flat(fn, init, xs)
    return _repeat("scan", flat, _length("scan", flat.xs), partition_fn is not default_partition)


@torch.compiler.disable
def scan_layers(
    layers: Iterable[nn.Module],
    input_data: Any,
    partition_fn: Any = default_partition,
    is_layer_pure: bool = False,
) -> Any:
    """Passes `input_data` through each layer in turn. The other arguments are those of `scan`.

    The first layer's code runs with each layer's parameters and buffers, so they must differ in
    nothing else. A tuple is unpacked into a layer's arguments.
    """
    layers = list(layers)
    states = [dict(layer.named_parameters()) | dict(layer.named_buffers()) for layer in layers]
    kinds = [
        (type(layer), {name: (tuple(x.shape), x.dtype) for name, x in state.items()})
        for layer, state in zip(layers, states, strict=True)
    ]
    for index, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(
                f"scan_layers needs like layers, but layer {index} is {kind}, "
                f"and the first is {kinds[0]}."
            )

    def arguments(x: Any) -> tuple[Any, ...]:
        return x if isinstance(x, tuple) else (x,)

    def turn(x: Any, state: dict[str, torch.Tensor]) -> tuple[Any, tuple[()]]:
        return torch.func.functional_call(layers[0], state, arguments(x)), ()

    failure = None
    if layers and _on_device(pytree.tree_leaves((input_data, states))):
        stacked = {name: scanning.stack([state[name] for state in states]) for name in states[0]}
        flat = _Flat(turn, input_data, stacked)
        try:
            loop = Scan(
                flat, flat.carry, flat.xs, len(layers), partition_fn is not default_partition
            )
        except Exception as error:
            failure = error
        else:
            return flat.results(*loop(flat.carry, flat.xs))[0]
    for layer in layers:
        input_data = layer(*arguments(input_data))
    if failure:
        _warn("scan_layers", failure)
    return input_data


@torch.compiler.disable
def fori_loop(lower: Any, upper: Any, body_fun: Callable[..., Any], *input_value: Any) -> Any:
    """Replaces the values with `body_fun(*values)`, `upper - lower` times.

    It gives the number of turns that are left, which is 0, and then the values. Bounds on the
    device are read only if there is a gradient to compute.
    """

    def step(*values: Any) -> tuple[Any, ...]:
        result = body_fun(*values)
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    count = upper - lower
    if _on_device([count]):
        with contextlib.suppress(Exception):  # Then the loop below says what is wrong, if anything.
            return control_flow.while_loop(
                lambda left, *_: left > 0,
                lambda left, *values: (left - 1, *step(*values)),
                [count.clamp_min(0), *input_value],
                [],
            )
    if (turns := int(count)) > 0:
        flat = _Flat(lambda values, _: (step(*values), ()), input_value, ())
        input_value = _repeat("fori_loop", flat, turns)[0]
    return count * 0, *input_value


@torch.compiler.disable
def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[torch.Tensor],
    model: nn.Module,
    *carried_tensors: torch.Tensor,
) -> Any:
    """Adds to each `grad` of `model` that of the mean loss over the rows of `iterable_tensors`.

    `train_step(*rows, *carried)` gives a loss, and then the new carried tensors if there are any.
    The result is the mean loss, followed by the last of those.
    """
    count = _length("gradient_accumulation", iterable_tensors)
    params = [param for param in model.parameters() if param.requires_grad]
    reached: set[int] = set()

    def turn(state: Any, rows: Sequence[torch.Tensor]) -> Any:
        sums, carried = state
        with torch.enable_grad():
            result = train_step(*rows, *carried)
            loss, *carried = result if carried else [result]
            grads = torch.autograd.grad(loss / count, params, allow_unused=True)
        reached.update(index for index, grad in enumerate(grads) if grad is not None)
        sums = [x if grad is None else x + grad for x, grad in zip(sums, grads, strict=True)]
        return (sums, [x.detach() for x in carried]), loss.detach()

    with torch.no_grad():
        start = list(map(torch.zeros_like, params)), list(carried_tensors)
        flat = _Flat(turn, start, list(iterable_tensors))
        (sums, carried), losses = _repeat("gradient_accumulation", flat, count)
        for param, grad in ((params[index], sums[index]) for index in sorted(reached)):
            param.grad = grad if param.grad is None else param.grad.add_(grad)
    return (losses.mean(), *carried) if carried else losses.mean()


def assume_pure(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as one node, whose Python runs once for each set of shapes and other arguments.

    It must change nothing. Tensors that it closes over are read anew at each call.
    """
    traces: dict[Any, tuple[Scan, _Flat]] = {}

    @functools.wraps(fn)
    @torch.compiler.disable
    def pure(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [index for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        xs = [leaves[index][None] for index in places]
        if not (xs and _on_device(xs)):
            return fn(*args, **kwargs)
        others = [None if index in places else x for index, x in enumerate(leaves)]
        modes = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
        )
        key = (
            structure,
            modes,
            *((x.shape, x.dtype, x.requires_grad) for x in xs),
            *((type(x), x) for x in others),
        )

        def turn(carry: tuple[()], row: list[torch.Tensor]) -> Any:
            given = dict(zip(places, row, strict=True))
            args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(others)])
            return carry, fn(*args, **kwargs)

        if key not in traces:
            if len(traces) >= _MAX_TRACES:
                del traces[next(iter(traces))]
            flat = _Flat(turn, (), xs)
            traces[key], flat.xs = (Scan(flat, [], xs, 1), flat), []
        loop, flat = traces[key]
        return flat.results([], [y.squeeze(0) for y in loop([], xs)[1]])[1]

    return pure
