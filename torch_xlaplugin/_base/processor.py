"""The instructions that this machine's processor has."""

import functools
import re
from pathlib import Path

import torch


@functools.cache
def features() -> tuple[str, ...]:
    found = re.search(
        r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    return tuple(found[1].split()) if found else ()


def has_bfloat16() -> bool:
    """Whether oneDNN multiplies bfloat16 with instructions for it. Emulated, it is far slower."""
    has_instructions = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features())
    library = torch.ops.mkldnn
    return has_instructions and library._is_mkldnn_bf16_supported()
