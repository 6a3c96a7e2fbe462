"""The GPUs that can be emulated, and that a dry run can compile for."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """The figures are from NVIDIA's data sheets and the CUDA guide's table of capabilities."""

    name: str
    capability: int  # 86 stands for 8.6.
    memory_mib: int  # What CUDA can allocate, which is a little under the nominal size.
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: int
    l2_mib: int


GPUS = {
    "t4": Gpu("Tesla T4", 75, 14_900, 40, 1.59, 320, 4),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 81_000, 108, 1.41, 2039, 40),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 80, 40_300, 108, 1.41, 1555, 40),
    "a10": Gpu("NVIDIA A10", 86, 22_500, 72, 1.695, 600, 6),
    "l4": Gpu("NVIDIA L4", 89, 22_500, 58, 2.04, 300, 48),
    "l40s": Gpu("NVIDIA L40S", 89, 45_400, 142, 2.52, 864, 96),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 81_000, 132, 1.98, 3352, 50),
    "h200": Gpu("NVIDIA H200", 90, 143_000, 132, 1.98, 4800, 50),
}
DEFAULT = "h100"


def find(name: str) -> Gpu:
    """Finds a GPU by its key, or by a longer name such as "NVIDIA A100 40GB"."""
    words = [word for word in re.split(r"[\s_-]+", name.lower()) if word]
    key = "-".join(word for word in words if word not in ("nvidia", "tesla", "80gb"))
    if key not in GPUS:
        raise ValueError(f"{name!r} is not a known GPU: use {', '.join(GPUS)}.")
    return GPUS[key]
