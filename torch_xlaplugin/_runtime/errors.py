"""Errors of transfers, compiles and runs, as torch's own exception types."""

import torch


def is_out_of_memory(error: Exception) -> bool:
    text = str(error)
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text


def translated(error: Exception) -> Exception:
    """Returns a new error with no traceback, since frames would keep the step's buffers alive."""
    if is_out_of_memory(error):
        return torch.OutOfMemoryError(f"The xla device is out of memory. {error}")
    return RuntimeError(f"XLA could not compile or run the step: {type(error).__name__}: {error}")
