"""FSDP2, tensor parallelism and pipelining, against training in one process on the CPU."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from jobs import four_ranks, two_ranks
from support import assert_close, samples
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint

import torch_xlaplugin
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.distributed import fsdp
from torch_xlaplugin.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

STEPS = 10


class Block(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6)
        self.checkpoints = checkpoints

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        return x + (
            checkpoint(self.branch, x, use_reentrant=False) if self.checkpoints else self.branch(x)
        )


def blocks(**options):
    return nn.Sequential(Block(**options), Block(**options))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def train(model, backward, make=torch.optim.AdamW):
    """Gives the parameters. On the device, also checks that each later step is one old program."""
    optimizer, counts = make(model.parameters(), lr=0.01), []
    for batch in torch.randn(STEPS, 2, 4, 4, 6, generator=torch.Generator().manual_seed(1)):
        backward(*batch)
        optimizer.step()
        optimizer.zero_grad()
        torch_xlaplugin.sync(wait=True)
        counts.append((samples("CompileTime"), samples("ExecuteTime")))
    if next(model.parameters()).device.type == "xla":
        assert counts[-1] == (counts[2][0], counts[2][1] + STEPS - 3)
        assert metrics.executed_fallback_ops() == []
    return {name: whole(param) for name, param in model.named_parameters()}, optimizer


def backward_of(model, mesh=None, clips=False):
    """On this rank's part of the batch."""
    device = next(model.parameters()).device

    def backward(*batch):
        x, y = (t.chunk(mesh.size())[mesh.get_local_rank()] if mesh else t for t in batch)
        F.mse_loss(model(x.to(device)).float(), y.to(device)).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return backward


def shard(model, mesh, **options):
    for module in *model, model:
        fully_shard(module, mesh=mesh, **options)


def split(model, mesh, sequences):
    layouts = {"input_layouts": Shard(1)} if sequences else {}
    plan = {
        "up": parallel.ColwiseParallel(**layouts),
        "down": parallel.RowwiseParallel(output_layouts=Shard(1) if sequences else None),
    }
    for block in model:
        parallel.parallelize_module(
            block, mesh, plan | ({"norm": parallel.SequenceParallel()} if sequences else {})
        )
    if sequences:
        ends = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        parallel.parallelize_module(
            model[0], mesh, parallel.PrepareModuleInput(**ends, use_local_output=True)
        )
        ends = {"output_layouts": Shard(1), "desired_output_layouts": Replicate()}
        parallel.parallelize_module(model[-1], mesh, parallel.PrepareModuleOutput(**ends))


@two_ranks
def test_fsdp2_from_meta_with_clipping_and_checkpointing():
    reference, mesh = blocks(), init_device_mesh("xla", (2,))
    with torch.device("meta"):
        model = blocks(checkpoints=True)
    shard(model, mesh)
    state = {
        name: distribute_tensor(x, mesh, [Shard(0)]) for name, x in reference.state_dict().items()
    }
    model.to_empty(device="xla").load_state_dict(state)
    actual, optimizer = train(model, backward_of(model, mesh, clips=True))
    assert_close(actual, train(reference, backward_of(reference, clips=True))[0])

    moments = [x for state in optimizer.state.values() for x in state.values() if x.ndim]
    held = sum(x.to_local().untyped_storage().nbytes() for x in (*model.parameters(), *moments))
    assert held == 3 * sum(param.nbytes for param in reference.parameters()) // 2


@two_ranks
def test_fsdp2_in_mixed_precision_is_as_near_as_with_gloo():
    reference, found = blocks(), {}
    for device in "xla", "cpu":
        model, mesh = copy.deepcopy(reference), init_device_mesh(device, (2,))
        shard(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        found[device] = train(model, backward_of(model, mesh), torch.optim.SGD)[0]
    exact = train(reference, backward_of(reference), torch.optim.SGD)[0]
    ours, theirs = (
        max((x[name].cpu() - exact[name]).abs().max() for name in exact) for x in found.values()
    )
    assert ours <= 2 * theirs


@two_ranks
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.sampled(1)
def test_tensor_parallelism(sequences):
    reference = blocks()
    split(model := copy.deepcopy(reference).to("xla"), init_device_mesh("xla", (2,)), sequences)
    assert_close(train(model, backward_of(model))[0], train(reference, backward_of(reference))[0])


@four_ranks
@pytest.mark.sweep
def test_fsdp2_over_tensor_parallelism():
    reference, mesh = blocks(), init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "model"))
    split(model := copy.deepcopy(reference).to("xla"), mesh["model"], sequences=True)
    shard(model, mesh["data"])
    assert_close(
        train(model, backward_of(model, mesh["data"]))[0],
        train(reference, backward_of(reference))[0],
    )


@two_ranks
def test_dtensors_in_compiled_code():
    mesh, x = init_device_mesh("xla", (2,)), torch.randn(5, 4)
    rows = distribute_tensor(x, mesh, [Shard(0)])

    @torch.compile(fullgraph=True)
    def gram(rows):
        return (rows.t() @ rows).redistribute(placements=[Replicate()]).to_local()

    assert_close(gram(rows), x.t() @ x)
    assert_close(rows.redistribute(placements=[Shard(1)]).full_tensor(), x)
    assert_close(DTensor.from_local(x.to("xla"), mesh, [Partial()]).full_tensor(), 2 * x)


def pipelined(kind):
    rank, size = dist.get_rank(), dist.get_world_size()
    reference = nn.Sequential(*(Block() for _ in range(size)))
    own = copy.deepcopy(reference[rank]).to("xla")
    schedule = kind(pipelining.PipelineStage(own, rank, size, torch.device("xla")), 4, F.mse_loss)

    def backward(x, y):
        schedule.step(
            *[x.to("xla")] * (rank == 0), target=y.to("xla") if rank == size - 1 else None
        )

    actual = train(own, backward)[0]
    train(reference, backward_of(reference))
    assert_close(actual, dict(reference[rank].named_parameters()))


@two_ranks
def test_gpipe():
    pipelined(pipelining.ScheduleGPipe)


@four_ranks
@pytest.mark.sweep
def test_one_forward_one_backward():
    pipelined(pipelining.Schedule1F1B)


@four_ranks
def test_messages_between_two_ranks_and_round_a_ring():
    rank = dist.get_rank()
    x = torch.tensor([-0.0, rank]).to("xla")
    if rank in (0, 3):
        (dist.send(x + 1, 0) if rank else dist.recv(x, 3))
    before, after = torch.empty(2, 2, device="xla")
    ring = [
        (dist.irecv, before, -1),
        (dist.isend, x, 1),
        (dist.isend, -x, -1),
        (dist.irecv, after, 1),
    ]
    for work in dist.batch_isend_irecv([dist.P2POp(f, t, (rank + n) % 4) for f, t, n in ring]):
        work.wait()
    held = [4, 1, 2, 3]
    assert [before[1].item(), after[1].item()] == [held[rank - 1], -held[(rank + 1) % 4]]
    with pytest.raises(NotImplementedError, match="Give `src`"):
        dist.recv(x)


@four_ranks
@pytest.mark.sweep
def test_an_asynchronous_save_loads_on_fewer_ranks_and_on_the_cpu(tmp_path):
    reference, mesh = blocks(), init_device_mesh("xla", (2, 2), mesh_dim_names=("copies", "shards"))
    shard(model := copy.deepcopy(reference), init_device_mesh("xla", (4,)))
    expected, optimizer = train(model, backward_of(model))
    expected = {name: x.cpu() for name, x in expected.items()}
    saving = dcp.async_save(
        dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path
    )
    optimizer.param_groups[0]["params"][0].data.zero_()
    saving.result()

    shard(fewer := blocks(), mesh["shards"])
    for other, options in (fewer, {}), (reference, {"no_dist": True}):
        optimizer = torch.optim.AdamW(other.parameters())
        state = dict(enumerate(get_state_dict(other, optimizer)))
        dcp.load(state, checkpoint_id=tmp_path, **options)
        set_state_dict(other, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        assert_close({name: whole(x) for name, x in other.named_parameters()}, expected)
        assert {state["step"].item() for state in optimizer.state.values()} == {STEPS}


@two_ranks
def test_torch_xlas_fsdp_trains_and_its_checkpoints_are_joined(tmp_path):
    def wrapped(model):
        policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
        return fsdp.XlaFullyShardedDataParallel(
            model.to("xla"), auto_wrap_policy=policy, flatten_parameters=True
        )

    reference = blocks()
    model = wrapped(copy.deepcopy(reference))
    optimizer = train(model, backward_of(model, init_device_mesh("xla", (2,))))[1]
    train(reference, backward_of(reference))
    saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(
        saved | {"optimizer": optimizer.state_dict()},
        tmp_path / f"a_{model.rank}.pth",
        master_only=False,
    )
    xm.rendezvous("saved")
    whole, _ = fsdp.consolidate_sharded_model_checkpoints(
        f"{tmp_path}/a", "_*.pth", save_model=False
    )
    assert_close(whole, dict(reference.state_dict()))
    (other := wrapped(blocks())).load_state_dict(saved["model"])
    x = torch.randn(2, 6)
    assert_close(other(x.to("xla")), reference(x))


@two_ranks
def test_torch_xlas_zero_averages_and_clips():
    reference = blocks()
    model, mesh = copy.deepcopy(reference).to("xla"), init_device_mesh("xla", (2,))
    make = functools.partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, max_norm=0.1
    )
    assert_close(
        train(model, backward_of(model, mesh), make)[0],
        train(reference, backward_of(reference, clips=True))[0],
    )


@four_ranks
def test_random_numbers_differ_between_shards_and_agree_between_copies():
    mesh = init_device_mesh("xla", (2, 2))
    x = distribute_tensor(torch.empty(2, 500), mesh, [Replicate(), Shard(0)])
    draws = torch.cat([x.normal_().to_local().clone() for _ in range(3)])
    dist.all_gather(found := list(torch.empty(4, 3, 500, device="xla")), draws)
    assert_close(found[:2], found[2:])
    assert (torch.cat(found[:2]).cpu().corrcoef() - torch.eye(6)).abs().max() < 0.2
