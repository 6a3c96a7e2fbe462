"""Progress lines and TensorBoard summaries for training scripts."""

import time
from collections.abc import Mapping
from typing import Any

from torch_xlaplugin import runtime as _runtime
from torch_xlaplugin.debug import metrics as _metrics

__all__ = [
    "close_summary_writer",
    "get_summary_writer",
    "now",
    "print_test_update",
    "print_training_update",
    "write_to_summary",
]


def now(format: str = "%H:%M:%S") -> str:
    """The local time, as `time.strftime` formats it."""
    return time.strftime(format)


def get_summary_writer(logdir: Any) -> Any:
    """A TensorBoard writer, or None if there is no `logdir`."""
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter  # Needs the package tensorboard.

    return SummaryWriter(logdir)


def close_summary_writer(summary_writer: Any) -> None:
    """Closes the writer, unless it is None."""
    if summary_writer is not None:
        summary_writer.close()


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    """Adds each entry as a scalar. With `write_xla_metrics`, adds the device's counters too."""
    if summary_writer is None:
        return
    counters = _metrics.counter_names() if write_xla_metrics else []
    scalars = {**(dict_to_write or {}), **{name: _metrics.counter_value(name) for name in counters}}
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def _print_line(phase: str, device: Any, **fields: Any) -> None:
    given = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    print(f"| {phase} Device={device}/{_runtime.global_ordinal()} {given} Time={now()}", flush=True)


def print_training_update(
    device: Any,
    step: int,
    loss: Any,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    """Prints a line with the loss and the rates, and adds the rates to `summary_writer`."""
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_line("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    scalars = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, dict_to_write=scalars)


def print_test_update(
    device: Any, accuracy: Any, epoch: int | None = None, step: int | None = None
) -> None:
    """Prints a line with the accuracy."""
    score = None if accuracy is None else f"{accuracy:.2f}"
    _print_line("Test", device, Step=step, Epoch=epoch, Accuracy=score)
