"""The host's cost for each operator and for a large step, and resident memory over a long run."""

import statistics
import time
from collections.abc import Callable

import torch
import transformers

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


def host_milliseconds(step: Callable[[], object]) -> tuple[float, float]:
    """This thread's time in `step`, and then in ending it."""
    start = time.thread_time()
    step()
    recorded = time.thread_time()
    torch_xlaplugin.sync()
    ended = time.thread_time()
    torch_xlaplugin.sync(wait=True)
    return 1e3 * (recorded - start), 1e3 * (ended - recorded)


def bert_step(device: str, compiles: bool = False) -> Callable[[], None]:
    """On the CPU the model is so narrow that its time is nearly all overhead."""
    narrow = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 99}
    config = transformers.BertConfig(**(narrow if device == "cpu" else {}))
    model = transformers.BertForSequenceClassification(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device)
    forward = torch.compile(model, backend="openxla") if compiles else model
    ids, labels = torch.randint(99, (2, 4)).to(device), torch.tensor([0, 1]).to(device)

    def learn() -> None:
        with torch.autocast(device, torch.float16):
            loss = forward(ids, labels=labels).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return learn


def report_bert() -> None:
    steps = {
        "Eager, on a narrow model": bert_step("cpu"),
        "The plain loop": bert_step("xla"),
        "`torch.compile` on the model": bert_step("xla", compiles=True),
    }
    host_milliseconds(learn := bert_step("xla"))
    with torch.xla.graph(graph := torch.xla.XLAGraph()):
        learn()
    steps["A captured step"] = graph.replay
    rounds = [[host_milliseconds(step) for step in steps.values()] for _ in range(18)]
    print("\n| BERT-base with AMP | In the step's calls, ms | To start its run, ms |")
    print("|---|---|---|")
    for name, *times in zip(steps, *rounds[3:], strict=True):
        record, dispatch = map(statistics.median, zip(*times, strict=True))
        print(f"| {name} | {record:.1f} | {dispatch:.1f} |")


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
