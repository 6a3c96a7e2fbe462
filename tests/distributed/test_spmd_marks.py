import copy
import io

import jax
import numpy as np
import pytest
import torch
from jobs import spmd, spmd_of_six
from support import assert_close, run_python, samples

import torch_xlaplugin
import torch_xlaplugin.core.xla_model as xm
import torch_xlaplugin.distributed.spmd as xs
import torch_xlaplugin.runtime as xr
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._executor.compile import targets
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._XLAC import _get_xla_sharding_spec as spec_of
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.distributed.parallel_loader import MpDeviceLoader
from torch_xlaplugin.experimental import xla_sharding


def square(ids=range(4)):
    return xs.Mesh(ids, (2, 2), ("x", "y"))


def assert_shards_are(marked, expected):
    for shard in marked.local_shards:
        index = shard.indices if shard.indices is ... else tuple(shard.indices)
        assert torch.equal(shard.unpadded_data, expected[index])
        assert shard.data.count_nonzero() == shard.unpadded_data.count_nonzero()
    assert torch.equal(marked.cpu(), expected)


@spmd
@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize(
    ("spec", "text", "shape"),
    [
        ((0, 1), "{devices=[2,2]0,1,2,3}", (3, 4)),
        (("y", "x"), "{devices=[2,2]0,2,1,3}", (3, 4)),
        ((("x", "y"), None), "{devices=[4,1]0,1,2,3}", (2, 7)),
        ((None, (1, "x")), "{devices=[1,4]0,2,1,3}", (5, 2)),
        ((None, "x"), "{devices=[1,2,2]0,1,2,3 last_tile_dim_replicate}", (5, 4)),
        ((None, None), "{replicated}", (5, 7)),
    ],
)
def test_each_device_holds_its_part_of_an_uneven_tensor(spec, text, shape, pending):
    expected = torch.arange(1, 36).view(5, 7)
    tensor = (expected - 1).to("xla") + 1 if pending else expected.to("xla")
    marked = xs.mark_sharding(tensor, square(), spec)
    assert spec_of(tensor) == marked.sharding_spec == text
    assert [shard.shard_device for shard in marked.local_shards] == [f"CPU:{n}" for n in range(4)]
    assert {shard.data.shape for shard in marked.local_shards} == {shape}
    assert_shards_are(marked, expected)


@spmd
def test_padding_takes_no_part_in_arithmetic():
    x = -torch.rand(5, 3) - 1
    marked = xs.mark_sharding(x.to("xla"), square(), ("x", "y"))

    def results(t):
        return t.max(), t.mean(0), t.softmax(1), t.T @ t, t.sort(0)[0], t.cumprod(0), t[-1], 1 / t

    assert_close(results(marked), results(x))


@spmd
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(1, 3), (0, 4)])
def test_odd_dtypes_and_sizes(dtype, shape):
    expected = (torch.rand(shape) * 3 + 1).to(dtype)
    marked = xs.mark_sharding(expected.to("xla"), square(), ("x", "y"))
    marked.mul_(marked)
    assert_shards_are(marked, expected * expected)


@spmd
def test_host_data_goes_straight_to_its_shards():
    known = set(map(id, jax.live_arrays()))
    tensor = (expected := torch.randn(1024, 1024)).to("xla")
    xs.mark_sharding(tensor, square(), ("x", "y"))
    tensor.copy_(expected)
    new = [array for array in jax.live_arrays() if id(array) not in known and array.ndim == 2]
    assert {shard.data.shape for array in new for shard in array.addressable_shards} == {(512, 512)}
    assert metrics.metric_data("OutboundData")[1] == 2 * expected.nbytes
    assert torch.equal(tensor.cpu(), expected)
    assert samples("ExecuteTime") == 0


@spmd
def test_a_mark_lasts_through_every_kind_of_write_until_it_is_cleared():
    expected = torch.randn(6, 4)
    tensor = expected.to("xla")
    xs.mark_sharding(tensor, square(), (("x", "y"), None))
    ones = torch.ones(6, 4)
    writes = [
        lambda t: t.add_(1),
        lambda t: t[1:3].zero_(),
        lambda t: t.copy_(ones.to(t.device)),
        lambda t: t.copy_(ones.to(t.device) * 3),
        lambda t: t.copy_(ones),
        lambda t: t.view(-1).mul_(2),
        lambda t: t.T.add_(1),
        lambda t: t.sub_(5),
    ]
    for write in writes:
        write(tensor)
        write(expected)
        torch_xlaplugin.sync()
        assert spec_of(tensor) == "{devices=[4,1]0,1,2,3}"
        assert_shards_are(xs.wrap_as_sharded_tensor(tensor), expected)
    assert _C.peek(tensor).addressable_data(0).shape == (2, 4)

    assert xs.clear_sharding(tensor) is tensor
    torch_xlaplugin.sync()
    assert spec_of(tensor) == ""
    assert torch.equal(tensor.cpu(), expected)


@spmd
def test_a_tensor_can_be_marked_again_and_its_copy_is_left_alone():
    expected = torch.randn(4, 4)
    tensor = expected.to("xla")
    xs.mark_sharding(tensor, square(), ("x", "y"))
    other = tensor.clone()
    assert_shards_are(xs.mark_sharding(tensor, xs.get_1d_mesh(), (None, 0)), expected)
    assert (spec_of(tensor), spec_of(other)) == ("{devices=[1,4]0,1,2,3}", "{devices=[2,2]0,1,2,3}")


@spmd
def test_marking_an_intermediate_value_or_a_view_changes_no_value_and_no_gradient():
    def run(device, mark):
        torch.manual_seed(1)
        leaf = torch.randn(4, 6).to(device).requires_grad_()
        hidden = leaf.exp()  # Backward needs this very tensor, at its present version.
        for view in (hidden, hidden.T, hidden[1:, ::2], hidden[:1].expand(4, 6)):
            mark(view)
        total = (mark(hidden) * hidden).sum()
        total.backward()
        return total, leaf.grad

    marked = run("xla", lambda tensor: xs.mark_sharding(tensor, square(), ("x", "y")))
    assert_close(marked, run("cpu", lambda tensor: tensor))
    assert samples("ExecuteTime") == 1


@spmd
@pytest.mark.parametrize("before", [True, False])
def test_the_marked_alias_shows_the_gradient(before):
    marked = xs.mark_sharding(torch.ones(4, device="xla", requires_grad=before), square(), ("x",))
    (marked.requires_grad_() * 3).sum().backward()
    assert marked.grad.tolist() == [3] * 4
    marked.grad = None
    assert marked.grad is None


@spmd
def test_results_are_split_as_their_inputs_suggest():
    marked = xs.mark_sharding(torch.randn(4, 4).to("xla"), square(), ("x", "y"))
    result = marked * 2
    torch_xlaplugin.sync()
    assert type(result) is torch.Tensor
    assert spec_of(result) == "{devices=[2,2]0,1,2,3}"


@spmd
def test_meshes_with_other_shapes_and_orders_meet_in_one_step():
    a, b = torch.randn(2, 4, 4)
    first = xs.mark_sharding(a.to("xla"), square(), ("x", "y"))
    second = xs.mark_sharding(b.to("xla"), xs.Mesh([2, 0, 3, 1], (4,)), (0, None))
    assert second.sharding_spec == "{devices=[4,1]2,0,3,1}"
    assert [shard.indices[0].start for shard in second.local_shards] == [1, 3, 0, 2]
    assert_close(first @ second, a @ b)
    assert_shards_are(first, a)
    assert_shards_are(second, b)


@spmd_of_six
def test_meshes_whose_axes_are_not_powers_of_two():
    x = torch.randn(7, 5)
    marked = []
    for shape, text in (((2, 3), "[2,3]"), ((3, 2), "[3,2]"), ((1, 6), "[1,6]")):
        marked.append(xs.mark_sharding(x.to("xla"), xs.Mesh(range(6), shape), (0, 1)))
        assert marked[-1].sharding_spec == f"{{devices={text}0,1,2,3,4,5}}"
        assert_shards_are(marked[-1], x)
    assert_close(sum(marked), 3 * x)


@spmd
def test_shards_can_be_loaded():
    expected = torch.randn(5, 4)
    source = xs.mark_sharding(expected.to("xla"), square(), ("x", None))
    assert [shard.replica_id for shard in source.local_shards] == [0, 1, 0, 1]
    target = xs.mark_sharding(torch.zeros(5, 4, device="xla"), square(), ("x", None))
    with pytest.raises(ValueError, match="needs shards of"):
        target.load_local_shards_(source.local_shards[:3])
    target.load_local_shards_(source.local_shards)
    assert torch.equal(target.global_tensor.cpu(), expected)


@spmd
def test_a_marked_tensor_copies_prints_saves_and_exports_as_a_plain_one():
    expected = torch.randn(3, 5)
    marked = xs.mark_sharding(expected.to("xla"), square(), ("x", "y"))
    xm.save(marked, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file), expected)
    assert torch.equal(copy.deepcopy(marked).cpu(), expected)
    assert np.array_equal(np.from_dlpack(marked), expected)
    assert np.array_equal(torch_xlaplugin._torch.dlpack._device_copy(marked), expected)
    assert f"{expected[2, 4]:.4f}" in repr(marked)
    assert "sharding" in xm.get_stablehlo(xs.mark_sharding(marked + 1, square(), ("y", None)))


@spmd
def test_a_bad_index_in_one_shard_raises_and_the_process_goes_on():
    table = torch.randn(4, 2).to("xla")
    indices = xs.mark_sharding(torch.tensor([0, 1, 2, 9]).to("xla"), xs.get_1d_mesh(), (0,))
    with pytest.raises(IndexError):
        table[indices].cpu()
    assert indices.sum().item() == 12


@spmd
def test_a_loader_shards_the_tensors_that_its_spec_fits():
    batches = [{"x": torch.randn(6, 2), "y": torch.arange(6)} for _ in range(3)]
    rows, labels = xs.ShardingSpec(square(), ("x", None)), xs.ShardingSpec(square(), (("x", "y"),))
    halves = "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"
    for given, y_text in ((rows, ""), ({"x": rows, "y": labels}, "{devices=[4]0,1,2,3}")):
        loaded = list(MpDeviceLoader(batches, "xla", input_sharding=given))
        assert {(spec_of(b["x"]), spec_of(b["y"])) for b in loaded} == {(halves, y_text)}
        assert_close(loaded, batches)
    with pytest.raises(ValueError, match=r"the keys \['z'\], but the batch has \['x', 'y'\]"):
        list(MpDeviceLoader(batches, "xla", input_sharding={"z": rows}))


@spmd
def test_all_the_devices_are_one_rank():
    assert xr.is_spmd()
    assert (xr.world_size(), xr.global_ordinal(), xr.process_count()) == (1, 0, 1)
    assert xr.global_runtime_device_count() == xr.addressable_runtime_device_count() == 4
    assert xm.all_reduce("sum", torch.ones((), device="xla")).item() == 1
    assert (square().size(), dict(square().shape())) == (4, {"x": 2, "y": 2})
    assert square().get_logical_mesh().tolist() == [[0, 1], [2, 3]]
    assert xla_sharding.mark_sharding is xs.mark_sharding


@spmd
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((range(8), (2, 4)), "needs 8 devices, but there are 4.* Set CPU_NUM_DEVICES"),
        ((range(2), (2,)), "needs 2 devices, but there are 4"),
        ((range(4), (-2, -2)), "positive integers"),
        ((range(4), (4.0,)), "positive integers"),
        (([0, 1, 2, 2], (4,)), "each number from 0 to 3 once"),
        ((range(3), (4,)), "each number from 0 to 3 once"),
        ((range(4), (2, 2), ("x",)), "needs 2 different axis names"),
        ((range(4), (2, 2), ("x", "x")), "needs 2 different axis names"),
    ],
)
def test_a_mesh_that_does_not_fit_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        xs.Mesh(*arguments)


@spmd
@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (("x",), ValueError, r"has 1 entries, but the tensor of shape \[2, 2\] has 2 dimensions"),
        (("x", "z"), ValueError, "'z' is not an axis of the mesh, which has {'x': 2, 'y': 2}"),
        ((0, 2), ValueError, "2 is not an axis"),
        (("x", 0), ValueError, "uses an axis of the mesh twice"),
        ("xy", TypeError, "A partition spec is a tuple"),
    ],
)
def test_a_bad_spec_raises_at_the_call(spec, error, message):
    tensor = torch.ones(2, 2, device="xla")
    with pytest.raises(error, match=message):
        xs.mark_sharding(tensor, square(), spec)
    assert (spec_of(tensor), tensor.sum().item()) == ("", 4)


def test_marks_need_spmd_and_an_xla_tensor():
    mesh = xs.get_1d_mesh()
    with pytest.raises(RuntimeError, match=r"Call runtime.use_spmd\(\) first"):
        xs.mark_sharding(torch.ones(2, device="xla"), mesh, (0,))
    with pytest.raises(TypeError, match="but got one on cpu"):
        xs.mark_sharding(torch.ones(2), mesh, (0,))


@pytest.mark.parametrize("devices", ["1", " 2 "])
@pytest.mark.sampled(1)
def test_spmd_can_begin_after_the_device_has_been_used(devices):
    program = """
        import torch, torch_xlaplugin as xla, torch_xlaplugin.distributed.spmd as xs
        ready, waiting = torch.arange(4.0).to("xla") * 2, torch.ones(4, device="xla")
        xla.sync()
        waiting += 1
        xla.runtime.use_spmd()
        marked = xs.mark_sharding(ready, xs.get_1d_mesh(), (0,))
        print((marked + waiting).tolist(), len(marked.local_shards))
    """
    run = run_python(program, PJRT_DEVICE="CPU", CPU_NUM_DEVICES=devices)
    assert run.stdout == f"[2.0, 4.0, 6.0, 8.0] {int(devices)}\n"


@spmd
def test_a_hybrid_mesh_keeps_each_hosts_devices_together():
    mesh = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("a", "b"))
    assert mesh.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    x = torch.arange(8.0).view(4, 2).to("xla")
    xs.mark_sharding(x, mesh, ("a", "b"))
    assert (x @ x.t()).sum().item() == 400


@spmd
def test_each_device_works_on_its_own_shard():
    mesh, x, w = xs.Mesh(range(4), (2, 2), ("a", "b")), torch.randn(4, 6), torch.randn(6, 6)
    weight = xs.mark_sharding(w.to("xla"), mesh, ("a", None))
    shard = xs.enable_manual_sharding(x.to("xla"), ("a", None), mesh=mesh)
    whole = xs.disable_manual_sharding(shard.cumsum(0) @ weight, ("a", None), (4, 6), mesh=mesh)
    assert_close(whole.global_tensor, torch.cat([part.cumsum(0) @ w for part in x.chunk(2)]))
    with pytest.raises(RuntimeError, match="with no read or end of the step in between"):
        xs.disable_manual_sharding(shard, ("a", None), (4, 6), mesh=mesh).cpu()


@spmd
def test_attention_that_is_split_by_batch_and_head_keeps_its_kernel_and_sends_nothing():
    def program(q, k, v, mask):
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return y, torch.autograd.grad(y, (q, k, v), y.detach().cos())

    mesh, mask = xs.Mesh(range(4), (2, 2), ("model", "data")), torch.rand(160, 160) < 0.9
    tensors = [torch.randn(6, heads, 160, 8, dtype=torch.float64) for heads in (4, 2, 2)]
    moved = [x.to("xla").requires_grad_() for x in tensors]
    for x in moved:
        xs.mark_sharding(x, mesh, ("data", "model", None, None))
    actual = program(*moved, mask.to("xla"))
    torch_xlaplugin.sync()
    text = next(reversed(executor.programs.entries.values())).compiled.result().as_text()
    assert text.count('"xlaplugin_call_aten"') == 2
    assert not targets._COMMUNICATES.search(text)
    assert_close(actual, program(*(x.requires_grad_() for x in tensors), mask))
