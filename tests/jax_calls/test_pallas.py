import functools
import re

import jax
import pytest
import torch
from jax.experimental import pallas as pl
from support import XLA, assert_close, samples

import torch_xlaplugin
from torch_xlaplugin import call_jax, runtime
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._jax_calls import traced
from torch_xlaplugin._lowering.ir.recorded import RecordedGraph
from torch_xlaplugin._lowering.passes import pipeline


def product(x, y, interpret=True, scale=1.0):
    def kernel(x_block, y_block, out):
        out[...] = x_block[...] * y_block[...] * scale

    block = pl.BlockSpec((8, 128), lambda row: (row, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=x.shape[0] // 8,
        in_specs=[block, block],
        out_specs=block,
        interpret=interpret,
    )(x, y)


@jax.custom_vjp
def square(x):
    return product(x, x)


square.defvjp(lambda x: (square(x), x), lambda x, grad: (product(x, grad, scale=2.0),))


def test_a_kernel_and_its_gradient_join_the_steps_program(monkeypatch):
    built, build = [], traced._build
    monkeypatch.setattr(traced, "_build", lambda *given: built.append(given) or build(*given))
    for _ in range(3):
        values = torch.randn(16, 128)
        x = values.to(XLA).requires_grad_()
        y = call_jax(square, (x + 1,))
        y.sum().backward()
        torch_xlaplugin.sync()
        assert_close([y, x.grad], [(values + 1) ** 2, 2 * (values + 1)])
    assert (len(built), samples("CompileTime"), samples("ExecuteTime")) == (2, 1, 3)


def test_a_number_inside_a_kernel_is_never_stale():
    x = torch.ones(8, 128).to(XLA)
    found = [call_jax(product, (x, x), {"scale": scale}) for scale in (2.0, 3.0)]
    assert [item.cpu().unique().item() for item in found] == [2, 3]


def test_a_compiled_kernel_on_the_cpu_is_refused_at_the_call():
    if runtime.device_type() != "CPU":
        pytest.skip("The accelerators compile kernels.")
    x = torch.ones(8, 128).to(XLA)
    with pytest.raises(ValueError, match="Only interpret mode is supported on CPU"):
        call_jax(product, (x, x, False))


@pytest.mark.parametrize(
    ("platform", "kind", "rows", "target"),
    [("tpu", "TPU v5 lite", 16, "tpu_custom_call"), ("cuda", "NVIDIA H100", 24, "mosaic|triton")],
)
def test_a_step_with_a_compiled_kernel_lowers_for_the_accelerators(platform, kind, rows, target):
    if runtime.device_type() != "CPU":
        pytest.skip("This kernel is written to be lowered, and call_jax would compile it.")

    def either(x):
        compiled = functools.partial(product, interpret=False)
        return jax.lax.platform_dependent(x, x, default=product, **{platform: compiled})

    # The two functions are one on the CPU, so with equal shapes they would share a kernel.
    x = torch.ones(rows, 128).to(XLA) + 1
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        launch = _C.graph_of([call_jax(either, (x,))])
        graph = RecordedGraph(launch)
        with jax.enable_x64(True):
            bound = graph.bind(graph.constants(launch.scalars))
            step = jax.jit(lambda *inputs: pipeline.emit(bound, pipeline.as_inputs(inputs)))
            lowered = step.trace(*graph.inputs).lower(lowering_platforms=(platform,))
    assert re.search(rf"custom_call @\S*({target})", lowered.as_text())
