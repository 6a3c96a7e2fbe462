"""Tokens of `generate` with a static cache, once its model is compiled, against eager's."""

import copy
import statistics
import time
from typing import Any

import torch
import transformers

import torch_xlaplugin
from torch_xlaplugin.debug import metrics

_TOKENS = 64
_MAX_WARM_UPS = 200
# Layers, width, heads and words. The weights are random.
_SIZES = {"distilgpt2's size": (6, 768, 12, 50257), "That of `generate_static`": (4, 256, 4, 4096)}


def generated(model: Any, prompt: torch.Tensor) -> tuple[float, list[int]]:
    """Milliseconds a token, and the text."""
    options = {"max_new_tokens": _TOKENS, "do_sample": False, "cache_implementation": "static"}
    start = time.perf_counter()
    text = model.generate(prompt.to(model.device), **options)[0].tolist()
    return 1e3 * (time.perf_counter() - start) / _TOKENS, text


def main() -> None:
    print("| GPT-2 | Eager, ms | xla, ms | Speed |\n|---|---|---|---|")
    for name, (layers, width, heads, words) in _SIZES.items():
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=words, n_embd=width, n_layer=layers, n_head=heads
        )
        config.bos_token_id = config.eos_token_id = None
        eager, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(words, (1, 12))
        ours = copy.deepcopy(eager).to(torch_xlaplugin.device())
        metrics.clear_all()
        for _ in range(_MAX_WARM_UPS):
            generated(ours, prompt)
            if metrics.counter_value("CachedCompile"):
                break
        turns = [[generated(model, prompt) for model in (eager, ours)] for _ in range(9)]
        if any(theirs[1] != own[1] for theirs, own in turns):
            raise SystemExit(f"{name}: the text is not eager's, so its time does not count.")
        times = [statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
        speed = statistics.median(theirs[0] / own[0] for theirs, own in turns)
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
