import io
import os
import signal
import stat

import pytest
import small_transformer as st
import torch
import torch.distributed.checkpoint as dcp
from jobs import Script, spmd, spmd_of_two_processes
from support import assert_close, twins
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torch_xlaplugin.core.xla_model as xm
import torch_xlaplugin.distributed.spmd as xs
from torch_xlaplugin._base.extension import _C
from torch_xlaplugin.experimental import distributed_checkpoint as xc


def by_torch_save(folder, model, optimizer):
    xm.save((model.state_dict(), optimizer.state_dict()), folder / "state.pt")
    xm.rendezvous("saved")

    def load(model, optimizer):
        weights, state = torch.load(folder / "state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    return load


def by_dcp(folder, model, optimizer, saver=None, loader=lambda: None):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    dcp.save(state_of(model, optimizer), checkpoint_id=folder, planner=saver)

    def load(model, optimizer):
        state = state_of(model, optimizer)
        planner = loader() if next(model.parameters()).is_xla else None
        dcp.load(state, checkpoint_id=folder, planner=planner)
        weights, moments = state.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    return load


def by_shards(folder, model, optimizer):
    load = by_dcp(folder, model, optimizer, xc.SPMDSavePlanner(), xc.SPMDLoadPlanner)
    chunks = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata["model.2.bias"].chunks
    assert sorted(chunk.sizes[0] for chunk in chunks) == [13, 16, 16, 16]
    return load


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(by_dcp, marks=spmd),
        pytest.param(by_torch_save, marks=spmd_of_two_processes, id="by_torch_save_of_two"),
        pytest.param(by_shards, marks=spmd_of_two_processes),
    ],
)
@pytest.mark.sampled(1)
def test_a_sharded_run_resumes_on_another_mesh_and_on_the_cpu(tmp_path, save):
    unbroken, model = twins(st.transformer())
    st.train(unbroken, st.adamw(unbroken), range(6))
    optimizer = st.adamw(st.sharded_both_ways(model, st.square_mesh()))
    st.train(model, optimizer, range(3), st.square_mesh())
    load = save(tmp_path, model, optimizer)

    line = xs.get_1d_mesh("fsdp")
    for mesh, model in ((line, st.fully_sharded(st.transformer(), line)), (None, st.transformer())):
        load(model, optimizer := st.adamw(model))
        st.train(model, optimizer, range(3, 6), mesh)
        assert_close(model.state_dict(), unbroken.state_dict(), atol=1e-4, rtol=0)
        for tensor in (model[0].weight, optimizer.state[model[0].weight]["exp_avg"]):
            assert not mesh or _C.peek(tensor).addressable_data(0).shape == (61, 8)


@spmd
def test_the_planners_take_tiny_empty_and_unmarked_tensors(tmp_path):
    def state(fill):
        tensors = [fill(shape).to("xla") for shape in ((1, 3), (0, 2), (), (4, 4))]
        for tensor in tensors[:2]:
            xs.mark_sharding(tensor, st.square_mesh(), (0, 1))
        return {"tensors": dict(enumerate(tensors)), "slice": fill((4, 4)).to("xla")[1]}

    saved, loaded = state(torch.randn) | {"step": 7}, state(torch.zeros) | {"step": 0}
    dcp.save(saved, checkpoint_id=tmp_path, planner=xc.SPMDSavePlanner())
    dcp.load(loaded, checkpoint_id=tmp_path, planner=xc.SPMDLoadPlanner())
    assert_close(loaded, saved, atol=0, rtol=0)


@spmd
def test_priming_makes_sharded_state_and_moves_no_weight():
    reference, model = twins(torch.nn.Linear(8, 8, bias=False))
    optimizer = xc.prime_optimizer(st.adamw(st.fully_sharded(model, xs.get_1d_mesh("fsdp"))))
    assert _C.peek(optimizer.state[model.weight]["exp_avg_sq"]).addressable_data(0).shape == (2, 8)
    assert torch.equal(model.weight.cpu(), reference.weight)


def test_a_writer_killed_in_mid_save_leaves_the_previous_file_whole(tmp_path):
    torch.save(previous := torch.arange(5), path := tmp_path / "my model.pt")
    # The limit kills the process in the write that passes it.
    program = """
        import resource, signal, torch, torch_xla.core.xla_model as xm
        weights = torch.ones(1 << 20).to("xla")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        xm.save(weights, "my model.pt")
    """
    with Script(tmp_path, program) as script:
        assert script.finish() == -signal.SIGXFSZ, script.output
    assert [partial.stat().st_size for partial in tmp_path.glob(".*.partial")] == [1 << 20]
    assert torch.equal(torch.load(path), previous)


def test_a_save_that_raises_leaves_only_the_previous_file(tmp_path):
    xm.save(torch.ones(2, device="xla"), path := tmp_path / "state.pt")
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        xm.save((n for n in ()), path)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.load(path).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="does not exist"):
        xm.save(1, tmp_path / "missing" / "state.pt")


def test_a_save_keeps_links_permissions_and_devices(tmp_path):
    (target := tmp_path / "target.pt").touch(0o600)
    (link := tmp_path / "latest.pt").symlink_to(target)
    xm.save(7, str(link))
    assert (link.is_symlink(), torch.load(target)) == (True, 7)
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        xm.save(8, pipe)
        assert (pipe.is_fifo(), torch.load(io.BytesIO(reader.read()))) == (True, 8)
