"""The xla process group, against Gloo's answers for the same calls on the CPU."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import four_ranks
from support import assert_close, twins, unbounded
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import torch_xlaplugin
from torch_xlaplugin.debug import metrics


def calls(device, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group, size - 1)
    is_root = rank == size - 1
    results = []

    def value(*shape):
        count = torch.Size(shape).numel()
        results.append((torch.arange(count).view(shape) + 10.0 * rank + len(results)).to(device))
        return results[-1]

    def values(*shape):
        return [value(*shape) for _ in range(size)]

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        dist.all_reduce(value(2, 3), op, group)
    dist.all_reduce(value(3), group=group, async_op=True).get_future().wait()
    dist.broadcast(value(2, 3), root, group)
    dist.reduce(reduced := value(2).clone(), root, group=group)
    results.append(reduced * is_root)
    dist.all_gather(values(2, 3), value(2, 3), group)
    dist.all_gather_into_tensor(value(2 * size, 3), value(2, 3), group)
    dist.reduce_scatter_tensor(value(2, 3), value(2 * size, 3), group=group)
    dist.reduce_scatter(value(2), values(2), group=group)
    parts = values(2)
    dist.gather(value(2), parts if is_root else None, root, group)
    dist.scatter(value(2), parts if is_root else None, root, group)
    dist.all_to_all_single(value(size, 2), value(size, 2), group=group)
    sent, received = list(range(size)), [rank] * size
    dist.all_to_all_single(value(sum(received), 2), value(sum(sent), 2), received, sent, group)
    return results


@four_ranks
@pytest.mark.parametrize("ranks", [[0, 1, 2, 3], [0, 2, 3]], ids=str)
def test_collectives_give_what_gloo_gives(ranks):
    group = dist.new_group(ranks)
    if dist.get_rank() in ranks:
        assert_close(calls("xla", group), calls("cpu", group))
    assert metrics.executed_fallback_ops() == []


@four_ranks
def test_collectives_that_gloo_lacks():
    rank = dist.get_rank()
    dist.all_reduce(mean := torch.tensor(float(rank)).to("xla"), dist.ReduceOp.AVG)
    ragged = [torch.empty(n, device="xla") for n in range(4)]
    dist.all_gather(ragged, torch.full((rank,), float(rank), device="xla"))
    traded = [torch.empty(n, dtype=torch.int64, device="xla") for n in range(4)]
    dist.all_to_all(traded, [torch.full((rank,), n, device="xla") for n in range(4)])
    assert mean.item() == 1.5
    assert [part.tolist() for part in ragged] == [[n] * n for n in range(4)]
    assert [part.tolist() for part in traded] == [[rank] * n for n in range(4)]


@four_ranks
def test_objects_barriers_and_compiled_code():
    rank = dist.get_rank()
    assert dist.get_backend() == "xla"
    dist.all_gather_object(found := [None] * 4, "r" * rank)
    assert found == ["", "r", "rr", "rrr"]

    @torch.compile
    def total(x):
        return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    result = total(torch.tensor([rank]).to("xla"))
    if rank == 0:
        assert result.item() == 13
    dist.barrier()
    assert result.item() == 13


@four_ranks
@pytest.mark.parametrize(
    "options", [{"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str
)
@pytest.mark.sampled(1)
def test_ddp_with_accumulation(options):
    rank = dist.get_rank()
    reference = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DistributedDataParallel(copy.deepcopy(reference).to("xla"), **options)
    optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in (model, reference)]
    for x in torch.randn(4, 2, 8, 3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        first, second = x.chunk(4, 1)[rank].to("xla")
        with model.no_sync():
            model(first).square().mean().backward()
        torch_xlaplugin.sync()
        model(second).square().mean().backward()
        (2 * reference(x).square().mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
        torch_xlaplugin.sync()
    assert_close(model.module.state_dict(), reference.state_dict())


@four_ranks
def test_ranks_may_be_in_different_buckets():
    rank = dist.get_rank()
    reference = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DistributedDataParallel(copy.deepcopy(reference).to("xla"))
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (model, reference)]
    for step in range(6):
        batches = [torch.randn(5 + step + 1500 * each, 3) for each in range(4)]
        model(batches[rank].to("xla")).square().mean().backward()
        sum(reference(x).square().mean() / 4 for x in batches).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch_xlaplugin.sync()
        # A message of a size that varies keeps that size.
        dist.all_reduce(counts := torch.ones(5 + step).to("xla") * 2)
        assert counts.tolist() == [8] * (5 + step)
    assert metrics.counter_value("PaddedRun") >= 6
    assert_close(model.module.state_dict(), reference.state_dict())


def test_one_process_is_a_group_too():
    dist.init_process_group("xla", init_method="xla://")
    try:
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        assert_close(calls("xla", dist.group.WORLD), calls("cpu", dist.group.WORLD))
    finally:
        dist.destroy_process_group()


def test_a_group_must_agree_with_the_devices_ranks():
    torch.ones(1, device="xla").item()
    with pytest.raises(ValueError, match="rank 0 of 1 to the xla device, but rank 1 of 2"):
        dist.init_process_group("xla", store=dist.HashStore(), rank=1, world_size=2)


@four_ranks
def test_a_rank_with_a_late_error_sends_zeros_and_steps_with_the_others():
    torch.manual_seed(0)
    rank, (reference, model) = dist.get_rank(), twins(nn.Linear(3, 2))
    x, labels = torch.randn(4, 3), torch.tensor([0, 7, 1, 1])
    model = DistributedDataParallel(model)
    F.cross_entropy(model(x[rank].to("xla")), unbounded(labels[rank])).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    with pytest.raises(IndexError) if rank == 1 else contextlib.nullcontext():
        torch_xlaplugin.sync(wait=True)
    (F.cross_entropy(reference(x), labels, ignore_index=7, reduction="sum") / 4).backward()
    torch.optim.SGD(reference.parameters(), 1).step()
    assert_close(model.module.state_dict(), reference.state_dict())
