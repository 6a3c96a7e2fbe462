"""The host's cost for each recorded operator, and resident memory over a long run."""

import statistics
import time
from collections.abc import Callable

import torch

import torch_xlaplugin
from benchmarks.worker import Trainer, Xla, memory_mb
from torch_xlaplugin.debug import metrics

_CALLS = 200


def microseconds_a_call(operation: Callable[[torch.Tensor], object], device: str) -> float:
    """From Python, so argument parsing, the dispatcher and freeing the result are included."""
    x, rounds = torch.ones(4, 4, device=device), []
    for _ in range(200):
        start = time.perf_counter()
        for _ in range(_CALLS):
            operation(x)
        rounds.append(1e6 * (time.perf_counter() - start) / _CALLS)
        torch_xlaplugin.sync(wait=True)
    return statistics.median(rounds)


def main() -> None:
    operations: dict[str, Callable[[torch.Tensor], object]] = {
        "x.relu()": torch.relu,
        "x + x": lambda x: x + x,
        "x * 0.5": lambda x: x * 0.5,
        "x.mm(x)": lambda x: x.mm(x),
        "x.sum(0)": lambda x: x.sum(0),
    }
    print("| Call | In the recorder, us | Whole call, us | Whole call on CPU, us |")
    print("|---|---|---|---|")
    for name, operation in operations.items():
        ours, eager = (microseconds_a_call(operation, device) for device in ("xla", "cpu"))
        _, _, samples = metrics.metric_data("LazyTracing") or (0, 0, ())
        inside = statistics.median(nanoseconds for _, nanoseconds in samples) / 1e3
        print(f"| `{name}` | {inside:.1f} | {ours:.1f} | {eager:.1f} |")

    trainer = Trainer("mlp", Xla("torch_xlaplugin"), None)
    trainer.time(1_000)
    early = memory_mb("VmRSS")
    trainer.time(9_000)
    late = memory_mb("VmRSS")
    print(
        f"\nResident memory of `mlp`: {early:.1f} MB at step 1,000 and {late:.1f} MB at step "
        f"10,000 ({late / early - 1:+.2%})."
    )


if __name__ == "__main__":
    torch_xlaplugin.runtime.set_execution("compile")
    main()
