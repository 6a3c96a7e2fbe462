"""The host's cost for each operator and for a large step, and resident memory over a long run."""

import statistics
import time
from collections.abc import Callable

import torch
import transformers

import torch_xlaplugin
from benchmarks.worker import Trainer, Xla, memory_mb
from torch_xlaplugin.amp import GradScaler, syncfree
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


def host_milliseconds(step: Callable[[], object]) -> tuple[float, float]:
    """This thread's time in `step`, and then in ending it, once its program is compiled."""
    rounds = []
    for _ in range(12):
        start = time.thread_time()
        step()
        recorded = time.thread_time()
        torch_xlaplugin.sync()
        rounds.append((recorded - start, time.thread_time() - recorded))
        torch_xlaplugin.sync(wait=True)
    record, dispatch = map(statistics.median, zip(*rounds[3:], strict=True))
    return 1e3 * record, 1e3 * dispatch


def report_bert() -> None:
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    model.to("xla").train()
    optimizer, scaler = syncfree.AdamW(model.parameters()), GradScaler()
    ids, labels = torch.randint(1000, (2, 16)).to("xla"), torch.tensor([0, 1]).to("xla")

    def learn() -> None:
        with torch.autocast("xla", torch.float16):
            loss = model(ids, labels=labels).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def total_ms(metric: str) -> float:
        return (metrics.metric_data(metric) or (0, 0))[1] / 1e6

    metrics.clear_all()
    record, dispatch = host_milliseconds(learn)
    made = total_ms("CompileTime") + total_ms("PersistentCacheLoadTime")
    metrics.clear_all()
    learn()
    inside = total_ms("LazyTracing")
    torch_xlaplugin.sync(wait=True)
    with torch.xla.graph(graph := torch.xla.XLAGraph()):
        learn()
    print(
        f"\nBERT-base with AMP: {made / 1e3:.1f} s to compile or load. A step takes the host "
        f"{record:.1f} ms to record, of which {inside:.1f} in the recorder, and {dispatch:.1f} to "
        f"start. A replay takes it {sum(host_milliseconds(graph.replay)):.1f} ms in all."
    )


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
    report_bert()


if __name__ == "__main__":
    torch_xlaplugin.runtime.set_execution("compile")
    main()
