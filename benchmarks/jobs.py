"""Whole jobs from an empty cache, compiles included: what a user waits for.

python -m benchmarks.jobs [--rounds N] [JOB ...]

The jobs on pretrained models download them, so they run only if they are named.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import models
from benchmarks.pretrained import Timed, chat, embedding, fine_tuning, photos
from benchmarks.worker import memory_mb


def _decoding(cache: str | None) -> Timed:
    import transformers

    config = transformers.GPT2Config(vocab_size=4096, n_embd=256, n_layer=4, n_head=4)
    config.bos_token_id = config.eos_token_id = None
    model = transformers.GPT2LMHeadModel(config).eval()
    prompts = [torch.randint(4096, (1, length)) for length in range(6, 36, 6)]
    options = {"max_new_tokens": 64, "do_sample": False, "cache_implementation": cache}

    def timed(device: str) -> float:
        model.to(device)
        return sum(model.generate(p.to(device), **options)[0, -60].item() for p in prompts)

    return timed


def generate() -> Timed:
    """Five prompts, with a cache that grows at every token."""
    return _decoding(None)


def generate_static() -> Timed:
    """The same with a static cache."""
    return _decoding("static")


def _train(model: nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> Timed:
    def timed(device: str) -> float:
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        return loss.item()

    return timed


def ragged() -> Timed:
    """150 steps of a small encoder, each batch as long as its longest text."""
    lengths = torch.randint(16, 80, (150,)).tolist()
    batches = [(torch.randint(4096, (8, n)), torch.randint(10, (8,))) for n in lengths]
    return _train(models.Encoder(4096, 128, 2), batches)


def short_run() -> Timed:
    """400 steps of `mlp`, which end before a compile could pay."""
    return _train(models.mlp(), [(torch.randn(32, 64), torch.randint(10, (32,)))] * 400)


def episodes() -> Timed:
    """An agent that reads each of its moves, and learns from episodes of any length."""
    agent = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 3))
    worlds = [torch.randn(length, 6) for length in torch.randint(5, 100, (120,)).tolist()]

    def timed(device: str) -> float:
        optimizer, score = torch.optim.Adam(agent.to(device).parameters(), lr=1e-4), 0.0
        for world in worlds:
            doubts = []
            for seen in world:
                odds = agent(seen.to(device)).log_softmax(0)
                doubts.append(-odds[odds.argmax().item()])
            optimizer.zero_grad()
            (loss := torch.stack(doubts).mean()).backward()
            optimizer.step()
            score += loss.item()
        return score

    return timed


def notebook() -> Timed:
    """Eight questions about each of 100 tables, with every answer looked at."""
    questions: list[Callable[[torch.Tensor], torch.Tensor]] = [
        lambda t: t.T.corrcoef(),
        lambda t: t.median(0).values,
        lambda t: t[t.norm(dim=1) < 4].var(0),
        lambda t: t.round().unique(),
        lambda t: t.histc(12),
        lambda t: torch.linalg.lstsq(t[:, 1:], t[:, :1]).solution,
        lambda t: t.diff(dim=0).abs().amax(0),
        lambda t: torch.fft.rfft(t, dim=0).abs(),
    ]
    tables = [torch.randn(100 + 3 * n, 3 + n % 11) for n in range(100)]
    return lambda device: sum(ask(t.to(device)).sum().item() for t in tables for ask in questions)


# Each makes its model and data on the host, and gives the part that is timed.
SHORT = generate, generate_static, ragged, short_run, episodes, notebook
JOBS = {job.__name__: job for job in (*SHORT, chat, embedding, fine_tuning, photos)}


def work(name: str, device: str) -> None:
    if device == "xla":
        import torch_xlaplugin  # noqa: F401
    # Any program pays for starting the runtime, and for what torch's optimizers import.
    torch.optim.SGD([torch.ones(1).to(device).cpu()]).step()
    torch.manual_seed(0)
    timed, start = JOBS[name](), time.perf_counter()
    check = timed(device)
    print(json.dumps([time.perf_counter() - start, check, memory_mb("VmHWM")]))


def in_a_new_process(name: str, device: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cold:
        command = [sys.executable, "-m", "benchmarks.jobs", name, "--on", device]
        environment = os.environ | {"XLA_PERSISTENT_CACHE_PATH": cold}
        return json.loads(subprocess.check_output(command, env=environment))


def row(name: str, rounds: int) -> str:
    turns = [[in_a_new_process(name, device) for device in ("cpu", "xla")] for _ in range(rounds)]
    if not all(math.isclose(eager[1], ours[1], rel_tol=2e-3) for eager, ours in turns):
        sys.exit(f"The result of {name} is not eager's, so its time does not count.")
    seconds, peaks = (
        [statistics.median(turn[side][figure] for turn in turns) for side in (0, 1)]
        for figure in (0, 2)
    )
    speed = statistics.median(eager[0] / ours[0] for eager, ours in turns)
    figures = "{:.2f} | {:.2f} | {:.2f} | {:,.0f} / {:,.0f}".format(*seconds, speed, *peaks)
    return f"| `{name}` | {JOBS[name].__doc__} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.jobs - JOBS.keys() or options.rounds < 1:
        parser.error(f"give at least one round, and jobs among {', '.join(JOBS)}")
    if options.on:
        return work(options.jobs[0], options.on)
    print("| Job | What it does | Eager, s | xla, s | Speed | Peak MB, eager / xla |")
    print("|---" * 6 + "|")
    for name in options.jobs or [job.__name__ for job in SHORT]:
        print(row(name, options.rounds), flush=True)


if __name__ == "__main__":
    main()
