"""Runs one operator of the database in one mode, on the device and on the CPU."""

import functools
import logging
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import comparison
import expectations
import samples
import torch
from samples import Sample, moved, tensors
from support import running, spoiled_padding
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_xlaplugin
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.distributed import spmd

SAMPLES = 3

sharding_seed = 0

# How the forward pass runs, and how the backward pass does.
EXECUTIONS = {
    "compile": ("compile", "compile"),
    "padded": ("compile", "compile"),  # One sample at three sizes, with NaN in the padding.
    "interpret": ("interpret", "interpret"),
    "recorded": ("recorded", "recorded"),
    "compiled-forward": ("compile", "interpret"),
    "compiled-backward": ("interpret", "compile"),
}
execution = "compile"


class Verdict(NamedTuple):
    # right, shapes (nothing else is comparable), wrong, error, crash, or none (does not apply).
    # Under "padded", also exact: it is right, but has no rule for dynamic sizes.
    status: str
    detail: str = ""
    fallbacks: tuple[str, ...] = ()
    why: str = ""  # What the planner logged about the fallbacks.


def _forward(info, sample, expected):
    return info.op(*sample.args, **sample.kwargs)


def _in_place(info, sample, expected):
    result = info.inplace_variant(*sample.args, **sample.kwargs)
    assert samples.is_foreach(info) or result is sample.args[0], "it gave another tensor"
    return sample.args[0]


def _out(info, sample, expected):
    if expected is None:
        expected = _forward(info, sample, None)
    device = sample.kwargs.get("device") or tensors(sample.args)[0].device
    # Each result goes to an empty tensor, which has to be resized.
    outs = [torch.empty(0, dtype=like.dtype, device=device) for like in tensors(expected)]
    single = isinstance(expected, torch.Tensor)
    info.op(*sample.args, **sample.kwargs, out=outs[0] if single else tuple(outs))
    return outs[0] if single else outs


def _gradients(info, sample, expected):
    results = _forward(info, sample, None)
    results = sample.source.output_process_fn_grad(results)
    results = [result for result in tensors(results) if result.requires_grad]
    inputs = [t for t in tensors((sample.args, sample.kwargs)) if t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Drawn in one precision, so that the float64 run gets the same numbers.
    kinds = [torch.complex64 if result.is_complex() else torch.float32 for result in results]
    weights = [
        torch.randn(result.shape, dtype=kind, generator=generator).to(result.device, result.dtype)
        for result, kind in zip(results, kinds, strict=True)
    ]
    with running(EXECUTIONS[execution][1]):
        return torch.autograd.grad(results, inputs, weights, materialize_grads=True)


class Mode(NamedTuple):
    dtype: torch.dtype
    run: Callable[..., Any] = _forward
    applies: Callable[[Any], Any] = lambda info: True


MODES = {
    "float32": Mode(torch.float32),
    "int64": Mode(torch.int64),
    "strided": Mode(torch.float32),
    "gradient": Mode(torch.float32, _gradients, lambda info: info.supports_autograd),
    "bfloat16": Mode(torch.bfloat16),
    "float16": Mode(torch.float16),
    "bool": Mode(torch.bool),
    "complex64": Mode(torch.complex64),
    "out": Mode(torch.float32, _out, lambda info: info.supports_out),
    "inplace": Mode(torch.float32, _in_place, lambda info: info.inplace_variant),
    "errors": Mode(torch.float32, applies=lambda info: info.error_inputs_func),
    "foreach": Mode(torch.float32),
    "foreach_inplace": Mode(torch.float32, _in_place, lambda info: info.inplace_variant),
}


def applies(info, mode):
    if samples.is_foreach(info) != mode.startswith("foreach"):
        return False
    if info.full_name in expectations.NOT_RUN or not MODES[mode].applies(info):
        return False
    return mode == "errors" or MODES[mode].dtype in info.supported_dtypes("cpu")


def _to_host(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def _to_device(info, sample):
    sample = moved(sample, "xla", on_host=expectations.ON_HOST.get(info.full_name, ()))
    if torch_xlaplugin.runtime.is_spmd():
        _shard(tensor for tensor in tensors((sample.args, sample.kwargs)) if tensor.is_xla)
    return sample


def _shard(operands):
    """Whether or not the dimensions divide. Seed 0 splits the first and the last."""
    mesh = spmd.Mesh(range(4), (2, 2))
    for position, operand in enumerate(operands):
        spec = [0, *[None] * (operand.ndim - 2), 1][: operand.ndim]
        if sharding_seed:
            draw = random.Random(repr((sharding_seed, position, operand.shape)))
            dims = [draw.choice([0, *range(operand.ndim + 1)]) for _ in range(2)]
            spec = [[axis for axis in (0, 1) if dims[axis] == d] for d in range(operand.ndim)]
        spmd.mark_sharding(operand, mesh, spec)


def _brief(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _references(info, mode, count):
    """Samples that eager accepts, with its results, and whether they are random."""
    dtype, run, _ = MODES[mode]
    fixed, drawn = [], []
    for source in samples.shuffled(info, dtype, mode, requires_grad=mode == "gradient"):
        if len(fixed) == count or len(drawn) > 4 * count:
            break
        state = torch.get_rng_state()
        try:
            sample = Sample.of(source.noncontiguous() if mode == "strided" else source)
            widen = dtype.itemsize == 2 and info.full_name in expectations.WIDENED_ON_THE_CPU
            expected = _to_host(run(info, moved(sample, "cpu", widen=widen), None))
            expected = expected.to(dtype) if widen else expected
        except Exception:
            continue
        (fixed if torch.equal(state, torch.get_rng_state()) else drawn).append((sample, expected))
    return fixed or drawn[:count], not fixed


def _compare(info, mode, sample, actual, expected):
    invariants = mode != "gradient" and expectations.INVARIANTS.get(info.full_name)

    def comparable(result):
        return tree_leaves(invariants(sample, *tensors(result)) if invariants else result)

    @functools.cache
    def in_float64():
        try:
            return comparable(
                _to_host(MODES[mode].run(info, moved(sample, "cpu", widen=True), None))
            )
        except Exception:
            return None

    comparison.assert_same_values(info, comparable(actual), comparable(expected), in_float64)


class _Handovers(TorchDispatchMode):
    """Only an operator with several results can give its backward pass more than a user sees."""

    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.found |= len(op._schema.returns) > 1
        return op(*args, **kwargs or {})


def _hands_over(info, references):
    with _Handovers() as handovers:
        for sample, _ in references:
            _forward(info, moved(sample, "cpu"), None)
    return handovers.found


def _check_values(info, mode, count):
    references, is_random = _references(info, mode, count)
    if not references or (
        len(set(EXECUTIONS[execution])) > 1 and not _hands_over(info, references)
    ):
        return Verdict("none")
    shapes_only = is_random or info.full_name in expectations.SHAPES_ONLY
    sample, results = None, []
    try:
        if execution == "recorded":
            for sample, expected in references:
                MODES[mode].run(info, _to_device(info, sample), expected)
            torch_xlaplugin.sync()
        # All are recorded before the first read, so that they cost one compile.
        for sample, expected in references:
            results.append(MODES[mode].run(info, _to_device(info, sample), expected))
        for (sample, expected), result in zip(references, results, strict=True):
            actual = _to_host(result)
            comparison.assert_same_kind(actual, expected)
            if not shapes_only:
                _compare(info, mode, sample, actual, expected)
    except Exception as error:
        status = "wrong" if isinstance(error, AssertionError) else "error"
        return Verdict(status, f"{_brief(error)} <- {sample}")
    return Verdict("shapes" if shapes_only else "right")


def _at_three_sizes(info, mode, references):
    """A sample and two longer ones that eager accepts, each with its result."""
    for sample, expected in references:
        sizes = {size for tensor in tensors(sample.args) for size in tensor.shape if size > 1}
        for size in random.Random(info.full_name).sample(sorted(sizes), len(sizes)):
            longer = [samples.lengthened(sample, size, size + more) for more in (5, 2)]
            try:
                results = [_to_host(MODES[mode].run(info, moved(x, "cpu"), None)) for x in longer]
            except Exception:
                continue
            return [(sample, expected), *zip(longer, results, strict=True)]
    return []


def _check_padded(info, mode, count):
    references, is_random = _references(info, mode, count)
    if is_random or info.full_name in {*expectations.SHAPES_ONLY, *expectations.NOT_LENGTHENED}:
        return Verdict("none")
    executor.renew()
    sample = None
    try:
        with spoiled_padding():
            for sample, expected in _at_three_sizes(info, mode, references):
                actual = _to_host(MODES[mode].run(info, _to_device(info, sample), expected))
                comparison.assert_same_kind(actual, expected)
                _compare(info, mode, sample, actual, expected)
    except Exception as error:
        status = "wrong" if isinstance(error, AssertionError) else "error"
        return Verdict(status, f"{_brief(error)} <- {sample}")
    if why := next(filter(None, (p.route.refusal for p in executor.programs.entries.values())), ""):
        return Verdict("exact", why)
    return Verdict("right" if metrics.counter_value("PaddedRun") else "none")


def _check_errors(info):
    """What eager refuses, the device refuses with the same exception, by the next wait."""
    torch.manual_seed(0)
    checked = False
    for case in info.error_inputs_func(info, "cpu"):
        sample = Sample.of(case.sample_input)
        try:
            _forward(info, moved(sample, "cpu"), None)
        except case.error_type as error:
            expected = error
        except Exception:
            continue
        else:
            continue
        checked = True
        try:
            result = _forward(info, _to_device(info, sample), None)
            torch_xlaplugin.sync(wait=True)
            del result
        except case.error_type:
            continue
        except Exception as error:
            return Verdict("wrong", f"{_brief(error)}, not {_brief(expected)} <- {sample}")
        return Verdict("wrong", f"no {_brief(expected)} <- {sample}")
    return Verdict("right" if checked else "none")


class _Reasons(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        error, line = record.exc_info and record.exc_info[1], record.getMessage()
        while error:
            line, error = f"{line} < {_brief(error)[:160]}", error.__cause__
        self.lines.append(line)


def check(info, mode, count=SAMPLES):
    if not applies(info, mode):
        return Verdict("none")
    metrics.clear_counters()
    log, reasons = logging.getLogger("torch_xlaplugin.fallback"), _Reasons()
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(reasons)
    try:
        with warnings.catch_warnings(action="ignore"), running(EXECUTIONS[execution][0]):
            values = _check_padded if execution == "padded" else _check_values
            verdict = _check_errors(info) if mode == "errors" else values(info, mode, count)
    finally:
        log.removeHandler(reasons)
        log.setLevel(level)
    try:
        # What a failed case left pending must not fail the next one.
        torch_xlaplugin.sync(wait=True)
    except Exception as error:
        if verdict.status in ("right", "shapes"):
            verdict = Verdict("error", _brief(error))
    fallbacks = tuple(metrics.executed_fallback_ops()) if mode != "errors" else ()
    return verdict._replace(fallbacks=fallbacks, why=reasons.lines[0] if reasons.lines else "")
