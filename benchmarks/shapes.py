"""What changing shapes cost under XLA_EXECUTION=compile: in a step, in recording, and in memory.

python -m benchmarks.shapes [steps] [recording] [memory]
"""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers
from torch import nn

import torch_xlaplugin
from benchmarks.worker import memory_mb
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._executor.shape_summary import Summary
from torch_xlaplugin.debug import metrics

_BOUND = 128
_SIZES = {"vocab_size": 4096, "hidden_size": 256, "num_attention_heads": 4}


def bert() -> nn.Module:
    config = transformers.BertConfig(intermediate_size=1024, num_hidden_layers=4, **_SIZES)
    return transformers.BertForMaskedLM(config)


def llama(layers: int = 4) -> nn.Module:
    config = transformers.LlamaConfig(
        intermediate_size=688, num_hidden_layers=layers, use_cache=False, **_SIZES
    )
    return transformers.LlamaForCausalLM(config)


def _trainer(model: nn.Module) -> Callable[[int], float]:
    optimizer = torch.optim.AdamW(model.to("xla").train().parameters())

    def step(length: int) -> float:
        ids, start = torch.randint(4096, (8, length)).to("xla"), time.perf_counter()
        model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xlaplugin.sync(wait=True)
        return time.perf_counter() - start

    return step


def steps() -> None:
    """The first shape has an exact program. The ten just below it share that one's bucket."""
    print("| Model | Exact step, ms | Padded over exact | Padding at lengths 17 to 128 |")
    print("|---|---|---|---|")
    for make in bert, llama:
        step, below = _trainer(make()), itertools.cycle(range(_BOUND - 10, _BOUND))
        for length in _BOUND, _BOUND, *itertools.islice(below, 10):
            step(length)
        pairs = [(step(_BOUND), step(next(below))) for _ in range(30)]
        ratio = statistics.median(padded / exact for exact, padded in pairs)
        for lengths in 500, 100:  # The first round settles the buckets.
            executor.summaries[:] = [summary := Summary()]
            for _ in range(lengths):
                step(random.randint(17, _BOUND))
        exact = 1e3 * statistics.median(exact for exact, _ in pairs)
        print(f"| `{make.__name__}` | {exact:.0f} | {ratio:.2f} | {summary.padding():.0%} |")


def recording() -> None:
    model = llama(layers=1).to("xla").eval().requires_grad_(False)

    def milliseconds(length: int) -> float:
        ids, start = torch.ones(1, length, dtype=torch.int64).to("xla"), time.perf_counter()
        _logits = model(ids).logits
        spent = time.perf_counter() - start
        torch_xlaplugin.sync(wait=True)
        return 1e3 * spent

    first, second = milliseconds(97), milliseconds(98)
    new, again = (statistics.median(map(milliseconds, range(99, 120))) for _ in range(2))
    print(
        f"\nRecording a decoder of one layer takes {first:.0f} ms at its first length and "
        f"{second:.0f} at its second. Then a new length takes {new:.1f}, and a repeat {again:.1f}."
    )


def memory() -> None:
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)).to("xla")
    optimizer, found = torch.optim.AdamW(model.parameters()), {}
    metrics.clear_all()
    for step, length in enumerate(random.sample(range(8193, 18193), 10_000), 1):
        model(torch.ones(length, 4).to("xla")).softmax(0).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xlaplugin.sync()
        if step in (1000, 2500, 5000, 10_000):
            found[step] = f"{memory_mb('VmRSS'):.0f} MB at step {step:,}"
    compiles = metrics.counter_value("PersistentCacheMiss") or 0
    compiles += metrics.counter_value("PersistentCacheHit") or 0
    print(f"\nEach step at a new length: {', '.join(found.values())}, with {compiles} programs.")


if __name__ == "__main__":
    random.seed(0)
    torch_xlaplugin.runtime.set_execution("compile")
    for part in steps, recording, memory:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
