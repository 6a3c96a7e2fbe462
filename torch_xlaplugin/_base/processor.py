"""The instructions that this machine's processor has."""

import functools
import re
from pathlib import Path

import torch


@functools.cache
def features() -> tuple[str, ...]:
    info = Path("/proc/cpuinfo").read_text()
    found = re.search(r"^(?:flags|Features)\s*:(.*)", info, re.MULTILINE)
    return tuple(found[1].split()) if found else ()


def has_bfloat16() -> bool:
    """Whether oneDNN has native bfloat16 matmuls here. Its emulation of them is far slower."""
    has_instructions = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features())
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
