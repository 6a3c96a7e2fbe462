"""Times DDP and FSDP2 on the device against the same code on the CPU with Gloo.

    torchrun --nproc-per-node 2 -m benchmarks.ranks

Each process holds both, and they take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_xlaplugin
from benchmarks.workloads import WORKLOADS

Step = Callable[[], torch.Tensor]


def step_of(name: str, kind: str, device: str, group: dist.ProcessGroup) -> Step:
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    model = work.model.to(device)
    if kind == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, device)
        for part in (*getattr(model, "layers", ()), model):
            fully_shard(part, mesh=mesh)
    assert work.optimizer
    optimizer = work.optimizer(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    x, y = work.batch()

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        if device == "xla":
            torch_xlaplugin.sync()
        return loss

    return step


def seconds(step: Step, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    loss.item()
    return (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "encoder", "decoder_train"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dist.init_process_group("xla", init_method="xla://")
    groups = {"cpu": dist.new_group(backend="gloo"), "xla": dist.group.WORLD}
    for name in options.workloads:
        for kind in "ddp", "fsdp2":
            steps = [step_of(name, kind, device, group) for device, group in groups.items()]
            losses = [[step().item() for _ in range(4)][-1] for step in steps]
            torch.testing.assert_close(losses[1], losses[0], rtol=2e-3, atol=0)
            count = 40 if name == "mlp" else 4
            times = [[seconds(step, count) for step in steps] for _ in range(options.rounds)]
            gloo, ours = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
            speed = statistics.median(a / b for a, b in times)
            if dist.get_rank() == 0:
                print(f"| {name} | {kind} | {gloo:.1f} | {ours:.1f} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
