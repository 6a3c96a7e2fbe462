import contextlib
import copy
import gc
import gzip
import io
import json
import runpy
from collections import Counter
from pathlib import Path

import jax
import pytest
import small_transformer as st
import torch
from jobs import spmd
from support import assert_close, samples, twins
from torch import nn
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

import torch_xlaplugin
import torch_xlaplugin.distributed.spmd as xs
from torch_xlaplugin import amp, debug
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._XLAC import _get_xla_sharding_spec as spec_of
from torch_xlaplugin.amp import syncfree
from torch_xlaplugin.debug import metrics, profiler
from torch_xlaplugin.experimental.spmd_fully_sharded_data_parallel import (
    SpmdFullyShardedDataParallel,
)

pytestmark = spmd

WITHIN = {"atol": 1e-4, "rtol": 0}


@pytest.mark.parametrize(
    "shard", [st.data_parallel, st.tensor_parallel, st.fully_sharded, st.sharded_both_ways]
)
@pytest.mark.sampled(2)
def test_a_sharded_transformer_trains_as_on_one_device(shard):
    reference, model = twins(st.transformer())
    mesh = st.square_mesh()
    model = shard(model, mesh)
    losses, programs = st.train(model, st.adamw(model), range(20), mesh)
    assert programs[2] == programs[-1]
    assert samples("ExecuteTime") == 20
    assert metrics.executed_fallback_ops() == []

    assert_close(losses, st.train(reference, st.adamw(reference), range(20))[0], **WITHIN)
    assert_close(model.state_dict(), reference.state_dict(), **WITHIN)


def bytes_on_each_device():
    torch_xlaplugin.sync(wait=True)
    gc.collect()
    buffers = {
        (shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    totals = Counter()
    for (device, _), size in buffers.items():
        totals[device] += size
    return totals


def test_full_sharding_leaves_each_device_a_quarter_of_the_state():
    before = bytes_on_each_device()
    mesh = xs.get_1d_mesh("fsdp")
    model = st.fully_sharded(st.transformer().to("xla"), mesh)
    optimizer = st.adamw(model)
    st.train(model, optimizer, range(3), mesh)
    optimizer.zero_grad()

    unsharded = 3 * sum(parameter.nbytes for parameter in model.parameters())
    taken = bytes_on_each_device() - before
    assert len(taken) == 4
    assert all(0.25 <= size / unsharded <= 0.3 for size in taken.values()), (taken, unsharded)


@pytest.mark.parametrize(
    "make",
    [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, syncfree.AdamW],
    ids=lambda make: f"{make.__module__}.{make.__name__}",
)
def test_marks_reach_gradients_and_optimizer_state(make):
    reference, model = twins(nn.Linear(7, 5, bias=False))
    expected = xs.mark_sharding(model.weight, st.square_mesh(), (0, 1)).sharding_spec
    optimizers = make(reference.parameters()), make(model.parameters())
    for x in torch.randn(3, 4, 7):
        for net, optimizer in zip((reference, model), optimizers, strict=True):
            optimizer.zero_grad()
            net(x.to(net.weight.device)).square().sum().backward()
            optimizer.step()
        torch_xlaplugin.sync()
    state = [value for value in optimizers[1].state[model.weight].values() if value.ndim]
    for tensor in (model.weight, model.weight.grad, *state):
        assert spec_of(tensor) == expected == "{devices=[2,2]0,1,2,3}"
        assert _C.peek(tensor).addressable_data(0).shape == (3, 4)
    assert_close(model.weight, reference.weight)


def test_accumulated_gradients_stay_sharded():
    reference, model = twins(nn.Linear(6, 4, bias=False))
    xs.mark_sharding(model.weight, st.square_mesh(), ((0, 1), None))
    for x in torch.randn(3, 2, 6):
        reference(x).sum().backward()
        model(x.to("xla")).sum().backward()
        torch_xlaplugin.sync()
        assert spec_of(model.weight.grad) == "{devices=[4,1]0,1,2,3}"
    assert_close(model.weight.grad, reference.weight.grad)


def test_a_convolutional_network_has_the_whole_batchs_statistics():
    reference, model = twins(
        nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2))
    )
    x = torch.randn(6, 3, 10, 10)
    sharded = xs.mark_sharding(x.to("xla"), st.square_mesh(), ((0, 1), None, None, None))
    for net, images in ((reference, x), (model, sharded)):
        net(images).square().mean().backward()
    assert_close(model.state_dict(), reference.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_autocast_and_the_gradient_scaler():
    mesh = st.square_mesh()
    reference, model = twins(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)))
    model = st.fully_sharded(model, mesh)
    optimizer, scaler = syncfree.SGD(model.parameters(), lr=0.1), amp.GradScaler(256.0)
    x = torch.randn(8, 8)
    for data in (x * float("inf"), x):
        optimizer.zero_grad()
        with torch.autocast("xla", torch.float16):
            output = model(xs.mark_sharding(data.to("xla"), mesh, (0, None)))
        assert output.dtype == torch.float16
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch_xlaplugin.sync()
    reference(x).square().mean().backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert scaler.get_scale() == 128
    assert_close(model.state_dict(), reference.state_dict(), atol=1e-3, rtol=0)


def test_torch_compile_with_a_mark_inside():
    mesh = st.square_mesh()
    reference, model = twins(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2)))
    xs.mark_sharding(model[0].weight, mesh, ("model", None))

    @torch.compile(backend="openxla")
    def forward(x):
        hidden = model[0](x).relu()
        xs.mark_sharding(hidden, mesh, ("fsdp", "model"))
        return model[1](hidden), hidden

    x = torch.randn(4, 6)
    output, hidden = forward(xs.mark_sharding(x.to("xla"), mesh, ("fsdp", None)))
    output.sum().backward()
    torch_xlaplugin.sync(wait=True)
    assert samples("ExecuteTime") == 1
    assert spec_of(hidden) == "{devices=[2,2]0,1,2,3}"
    assert spec_of(model[0].weight.grad) == spec_of(model[0].weight)
    reference[1](reference[0](x).relu()).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_dropout_does_not_depend_on_the_sharding():
    def dropped(spec):
        torch.manual_seed(3)
        x = xs.mark_sharding(torch.ones(8, 6, device="xla"), st.square_mesh(), spec)
        return nn.functional.dropout(x).cpu()

    whole = dropped((None, None))
    assert torch.equal(dropped((0, 1)), whole)
    assert not torch.equal(whole[:4], whole[4:])


def test_the_wrapper_keeps_the_modules_names_and_mode():
    model = st.transformer(2)
    names = list(model.state_dict())
    wrapped = SpmdFullyShardedDataParallel(
        copy.deepcopy(model),
        st.square_mesh(),
        auto_wrap_policy=lambda *args: transformer_auto_wrap_policy(*args, {st.Block}),
        extra_data_axis="model",
    )
    assert [type(layer) for layer in wrapped.module][1:3] == [SpmdFullyShardedDataParallel] * 2
    assert list(wrapped.state_dict()) == [name for name, _ in wrapped.named_parameters()] == names
    assert not wrapped.eval()[1].module.training

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)
    wrapped.load_state_dict(model.state_dict())
    output = wrapped(st.batch(0).to("xla"))
    assert spec_of(output) == "{devices=[4,1,1]0,2,1,3}"
    assert_close(output, model(st.batch(0)))


def test_the_wrapper_needs_a_mesh_with_its_axis():
    with pytest.raises(ValueError, match="needs a mesh"):
        SpmdFullyShardedDataParallel(nn.Linear(2, 2))
    xs.set_global_mesh(mesh := xs.get_1d_mesh("data"))
    assert xs.get_global_mesh() is mesh
    with pytest.raises(ValueError, match=r"needs an axis 'fsdp', but has {'data': 4}"):
        SpmdFullyShardedDataParallel(nn.Linear(2, 2))
    xs.set_global_mesh(None)


def test_the_profiler_and_explain_know_a_sharded_step(tmp_path):
    mesh = st.square_mesh()
    weight = xs.mark_sharding(torch.randn(64, 64).to("xla"), mesh, (0, 1))

    def step():
        weight.copy_((weight @ weight).tanh())
        torch_xlaplugin.sync(wait=True)

    step()
    profiler.start_trace(str(tmp_path))
    step()
    profiler.stop_trace()
    [file] = tmp_path.rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    sources = {
        e["args"]["source"] for e in events if e.get("args", {}).get("operator") == "aten::mm"
    }
    assert sources == {f"{__file__}:{step.__code__.co_firstlineno + 1}"}

    with debug.explain(json=tmp_path / "report.json", file=io.StringIO()):
        for _ in range(4):
            step()
    [program] = json.loads((tmp_path / "report.json").read_text())["programs"]
    assert program["flops"] == pytest.approx(2 * 64**3, rel=0.01)


def test_the_example_learns():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spmd.py"))
    loss, shards = output.getvalue().splitlines()
    assert float(loss.removeprefix("loss ")) < 0.6
    assert shards == "the first weight lies in 4 shards of [64, 32]"


@spmd
def test_a_sharded_batch_of_any_length_takes_one_padded_program():
    mesh = xs.get_1d_mesh("data")
    host, device = twins(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)))
    metrics.clear_all()
    for length in 9, 12, 7, 15, 10:
        batch = (x := torch.randn(8, length, 4)).to("xla")
        xs.mark_sharding(batch, mesh, ("data", None, None))
        y = device(batch).softmax(1)
        xs.mark_sharding(y, mesh, ("data", None, None))
        assert_close(y, host(x).softmax(1))
        assert spec_of(y) == spec_of(batch)
    assert (samples("CompileTime"), metrics.counter_value("PaddedRun")) == (2, 4)
