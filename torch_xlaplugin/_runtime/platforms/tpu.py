"""Google's TPUs."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path

from torch_xlaplugin._base import settings
from torch_xlaplugin._runtime import peers
from torch_xlaplugin._runtime.platforms.base import Platform

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0  # Its network cards and disks have this vendor too.
_CHIPS = frozenset({0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76})


def _is_chip(folder: Path) -> bool:
    vendor, device = (int((folder / name).read_text(), 16) for name in ("vendor", "device"))
    return vendor == _GOOGLE and device in _CHIPS


def _one_chip_each(grid: Sequence[int], ports: Sequence[int]) -> list[dict[str, str]]:
    """For each rank, the variables that give it one chip of a host whose chips form `grid`."""
    shared = {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": ",".join(map(str, grid)),
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    visible = settings.text("TPU_VISIBLE_CHIPS")
    names = visible.replace(" ", "").split(",") if visible else map(str, range(len(ports)))
    return [
        dict(shared, CLOUD_TPU_TASK_ID=str(rank), TPU_VISIBLE_CHIPS=name, TPU_PROCESS_PORT=port)
        for rank, (name, port) in enumerate(zip(names, map(str, ports), strict=False))
    ]


class Tpu(Platform):
    name = "TPU"
    install_advice = "Install the `tpu` extra, as in `pip install '.[tpu]'`."
    is_exclusive = True

    def chips(self, requested: Platform | None = None) -> int:
        """Counts the TPU chips of this host that JAX could open, without loading libtpu."""
        if requested not in (None, self) or importlib.util.find_spec("libtpu") is None:
            return 0
        return sum(map(_is_chip, _PCI_DEVICES.glob("*")))

    def is_present(self) -> bool:
        return self.chips() > 0

    def rank_variables(
        self, places: Sequence[Sequence[int]], hosts: int, count: int | None
    ) -> list[dict[str, str]]:
        # The two cores of an older chip are two devices with the same coordinates.
        grid = [len(set(axis)) for axis in zip(*places, strict=True)]
        total = math.prod(grid)
        if hosts > 1:
            raise NotImplementedError(
                f"launch serves the TPU chips of one host, but this slice has {hosts}. Use SPMD."
            )
        if count not in (None, total):
            raise ValueError(
                f"On a host with {total} TPU chips, nprocs is 1 or {total}, not {count}."
            )
        return _one_chip_each(grid, peers.free_ports(total))

    def library_versions(self) -> Sequence[object]:
        return [settings.text("LIBTPU_INIT_ARGS")]


TPU = Tpu()
