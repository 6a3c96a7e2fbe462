"""The precision of float32 matmuls on an accelerator, under torch_xla's names."""

import torch

__all__ = ["get_mat_mul_precision", "set_mat_mul_precision"]

_IN_TORCH = {"default": "medium", "high": "high", "highest": "highest"}


def set_mat_mul_precision(precision: str) -> None:
    """`torch.set_float32_matmul_precision`, where `"default"` is torch's `"medium"`."""
    if precision not in _IN_TORCH:
        raise ValueError(f"Unknown precision {precision!r}: use one of {', '.join(_IN_TORCH)}.")
    torch.set_float32_matmul_precision(_IN_TORCH[precision])


def get_mat_mul_precision() -> str:
    """`torch.get_float32_matmul_precision`, with `"default"` for torch's `"medium"`."""
    return torch.get_float32_matmul_precision().replace("medium", "default")
