"""The time and memory that compiling a training step takes, by its length.

    python -m benchmarks.depth

Each case has a process of its own, an empty cache, and XLA_EXECUTION=compile.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import torch_xlaplugin
from benchmarks import models, worker
from torch_xlaplugin.experimental.scan_layers import scan_layers

Case = tuple[nn.Module, Callable[[], torch.Tensor]]


def lstm(length: int) -> Case:
    layer, x = nn.LSTM(32, 64), torch.randn(length, 16, 32).to("xla")
    return layer, lambda: layer(x)[0]


def cells(length: int) -> Case:
    cell, x = nn.LSTMCell(32, 64), torch.randn(length, 16, 32).to("xla")

    def forward() -> torch.Tensor:
        state = None
        return torch.stack([(state := cell(row, state))[0] for row in x])

    return cell, forward


def mlp(depth: int) -> Case:
    model, x = models.mlp(depth=depth), torch.randn(32, 64).to("xla")
    return model, lambda: model(x)


def scanned(depth: int) -> Case:
    layers = nn.ModuleList(
        nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(depth)
    )
    x = torch.randn(4, 32, 64).to("xla")
    return layers, lambda: scan_layers(layers, x)


# With two lengths, and whether the step includes AdamW's.
CASES = [
    (lstm, (10, 100), True),
    (cells, (10, 100), True),
    (mlp, (8, 80), True),
    (scanned, (4, 48), False),
    (scanned, (4, 48), True),
]


def first_step(case: Callable[[int], Case], length: int, updates: bool) -> tuple[float, float]:
    """Seconds, and megabytes beyond an idle runtime."""
    model, forward = case(length)
    optimizer = torch.optim.AdamW(model.to("xla").parameters())
    (torch.ones(2, device="xla") + 1).sum().item()
    worker.forget_peak_memory()
    baseline, start = worker.peak_data_mb(), time.perf_counter()
    forward().square().mean().backward()
    if updates:
        optimizer.step()
    torch_xlaplugin.sync(wait=True)
    return time.perf_counter() - start, worker.peak_data_mb() - baseline


def alone(case: Callable[[int], Case], length: int, updates: bool) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XLA_EXECUTION="compile", XLA_PERSISTENT_CACHE_PATH=cache)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(first_step, case, length, updates).result()


def main() -> None:
    for case, lengths, updates in CASES:
        (short, _), (long, megabytes) = (alone(case, length, updates) for length in lengths)
        sizes = "{} and {}".format(*lengths)
        figures = f"{short:.1f} and {long:.1f} | {long / short:.1f} | {megabytes:.0f}"
        print(f"| {case.__name__} | {updates} | {sizes} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
