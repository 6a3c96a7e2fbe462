"""Every hand-written operator lowers for the accelerators. This needs none, and runs nothing.

With COMPILE_FOR=h100, or another GPU that dry_run knows, XLA also compiles each for that GPU.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
import warnings

import extra_calls
import jax
import pytest
import samples
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_xlaplugin._dry_run import topologies
from torch_xlaplugin._executor.compile.targets import ranks_sharding
from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.frontend import builder, handwritten, inference, schemas
from torch_xlaplugin._lowering.frontend.registry import LOWERINGS
from torch_xlaplugin._lowering.ir.call import Call
from torch_xlaplugin._lowering.ir.specs import NotLowerable, Number, Operand, leaves, map_leaves
from torch_xlaplugin._runtime.platforms import gpus

_CANDIDATES = 6
_OURS = "aten", "prims", "xlaplugin"  # Other tests lower operators of their own.

# Custom calls that only XLA:CPU can run.
_CPU_ONLY = re.compile(r"custom_call @\"?(lapack_|xla_ffi_python_cpu|xla_python_cpu|xlaplugin)")

_lowered_by = functools.cache(builder.lowered_by)


@functools.cache
def _name(op):
    """Overloads that share a name and a function count as one operator."""
    own = op.overloadpacket, LOWERINGS[op].function
    return next(
        str(o) for o, entry in LOWERINGS.items() if (o.overloadpacket, entry.function) == own
    )


def _described(op, args, kwargs):
    """The arguments as the recorder would give them to the planner."""
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    operands, scalars = itertools.count(), itertools.count()
    slots = handwritten.slot_names(LOWERINGS[builder.lowered_by(op)])

    def describe(argument):
        def leaf(item):
            if isinstance(item, torch.Tensor):
                return Operand(tuple(item.shape), item.stride(), item.dtype, next(operands))
            if argument.name in slots and type(item) in (int, float):
                return Number(next(scalars), item, item)
            return None if isinstance(item, torch.Generator) else item

        return map_leaves(leaf, given.get(argument.name, argument.default_value))

    return [describe(argument) for argument in op._schema.arguments]


class _Collector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        target = _lowered_by(op)
        direct = target is op or target is schemas.functional_of(op)
        if direct and target in LOWERINGS and len(self.calls[_name(target)]) < _CANDIDATES:
            arguments = _described(op, args, kwargs or {})
            if target is not op:
                arguments = schemas.functional_arguments(op, arguments)
            operands = [item for item in leaves(arguments) if isinstance(item, Operand)]
            numbered = [operand.index for operand in operands] == list(range(len(operands)))
            if numbered and not any(0 in operand.shape for operand in operands[:1]):
                self.calls[_name(target)].append((target, arguments))
        return op(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    """By operator, some of the calls that the database's samples make on the CPU."""
    collector = _Collector()
    with warnings.catch_warnings(action="ignore"):
        for call in extra_calls.CALLS:
            # Some have no CPU kernel. By then the collector has seen them.
            with collector, contextlib.suppress(NotImplementedError):
                call()
        for info in samples.OPERATORS.values():
            kinds = (torch.float32, torch.int64, torch.complex64)
            dtype = next((kind for kind in kinds if kind in info.supported_dtypes("cpu")), None)
            if dtype is None or samples.is_foreach(info):
                continue
            grad = info.supports_autograd and dtype != torch.int64
            for sample in samples.shuffled(info, dtype, "platforms", grad, among=20)[:_CANDIDATES]:
                with collector, contextlib.suppress(Exception):
                    results = samples.tensors(info.op(sample.input, *sample.args, **sample.kwargs))
                    sum(r.abs().sum() for r in results if r.requires_grad).backward()
    return collector.calls


def _traced(op, arguments, **placement):
    body = handwritten.body(LOWERINGS[op], arguments, inference.infer(op, arguments))
    call = Call(op._schema.name, arguments, body)
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in call.scalars]
    return jax.jit(call.emit, **placement).trace(call.operands, scalars)


def _compile(op, arguments, gpu):
    is_collective = op is torch.ops.xlaplugin.collective.default
    devices = topologies.devices(gpu, arguments[3] if is_collective else 1)
    there = ranks_sharding(devices)
    with selection.lowering_for(devices[0]):
        lowered = _traced(op, arguments, in_shardings=there, out_shardings=there).lower()
    lowered.compile({"xla_gpu_autotune_level": 0})


@pytest.mark.parametrize("name", sorted({_name(op) for op in LOWERINGS if op.namespace in _OURS}))
def test_lowers_for_cuda_and_tpu(calls, name):
    with jax.enable_x64(True):
        for op, arguments in calls[name]:
            with contextlib.suppress(NotLowerable):
                traced = _traced(op, arguments)
                break
        else:
            pytest.fail("No call reaches this lowering. Add one to extra_calls.py.")
        for platform in ("cuda", "tpu"):
            assert not _CPU_ONLY.search(traced.lower(lowering_platforms=(platform,)).as_text())
        if gpu := os.environ.get("COMPILE_FOR"):
            _compile(op, arguments, gpus.find(gpu))
