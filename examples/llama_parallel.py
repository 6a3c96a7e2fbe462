"""Trains a small Llama with FSDP2 over tensor parallelism, and resumes on any number of ranks.

    torchrun --nproc-per-node 4 examples/llama_parallel.py --tensor-parallel 2 --steps 20
    torchrun --nproc-per-node 2 examples/llama_parallel.py --steps 40

The second command goes on from the first one's checkpoint. The model learns to count.
"""

import argparse
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_xlaplugin
from torch_xlaplugin.experimental.distributed_checkpoint import CheckpointManager

# Words, width, width of a head, inner width, layers, and the length of a text.
SIZES = {
    "tiny": (64, 32, 8, 64, 1, 16),
    "small": (1024, 256, 32, 704, 4, 128),
    "7b": (32000, 4096, 128, 11008, 32, 2048),
}


def rotated(x):
    half = x.shape[-1] // 2
    rates = 10000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * rates
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Layer(nn.Module):
    def __init__(self, width, head, inner):
        super().__init__()
        self.head, self.first, self.second = head, nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (
            f(h).unflatten(2, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def llama(size):
    words, width, head, inner, layers, _ = SIZES[size]
    return nn.Sequential(
        nn.Embedding(words, width),
        *(Layer(width, head, inner) for _ in range(layers)),
        nn.RMSNorm(width),
        nn.Linear(width, words, bias=False),
    )


def sharded(options, mesh):
    with torch.device("meta"):
        model = llama(options.size)
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("o", "down")}
    precision = MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None)
    for part in (*model[1:-2], model):
        if part is not model and options.tensor_parallel > 1:
            parallelize_module(part, mesh["model"], plan)
        fully_shard(part, mesh=mesh["data"], mp_policy=precision)
    model.to_empty(device=mesh.device_type)
    for param in model.parameters():
        nn.init.normal_(param, std=0.02) if param.ndim == 2 else nn.init.ones_(param)
    return model


def train(rank, options):
    dist.init_process_group("xla", init_method="xla://")
    shape = dist.get_world_size() // options.tensor_parallel, options.tensor_parallel
    mesh = init_device_mesh("xla", shape, mesh_dim_names=("data", "model"))
    torch.manual_seed(0)
    model = sharded(options, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    manager = CheckpointManager(options.folder, options.save_every, max_to_keep=2)
    if first := max(manager.all_steps(), default=0):
        manager.restore(first, loaded := state())
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    torch_xlaplugin.sync()

    words, *_, length = SIZES[options.size]
    for step in range(first + 1, options.steps + 1):
        started = time.perf_counter()
        # The batch depends on the step alone, so every number of ranks sees the same.
        starts = torch.randint(words, (8, 1), generator=torch.Generator().manual_seed(step))
        own = starts.chunk(shape[0])[mesh["data"].get_local_rank()]
        text = ((own + torch.arange(length + 1)) % words).to("xla")
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        torch_xlaplugin.sync()
        if rank == 0:
            print(
                f"step {step}: loss {mean.item():.4f}, {time.perf_counter() - started:.2f} s",
                flush=True,
            )
        if manager.should_save(step):
            manager.save_async(step, state())
    manager.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="RANKS")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--folder", default="llama-checkpoints")
    torch_xlaplugin.launch(train, (parser.parse_args(),))
