"""What Lightning asks about TPUs. On any other platform the answer is that there are none."""

import importlib.util
from pathlib import Path

from torch_xlaplugin._base import settings as _settings
from torch_xlaplugin._runtime import client as _client

__all__ = ["get_tpu_env", "num_available_devices"]

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0  # Its network cards and disks have this vendor too.
_CHIPS = frozenset({0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76})


def _is_chip(folder: Path) -> bool:
    vendor, device = (int((folder / name).read_text(), 16) for name in ("vendor", "device"))
    return vendor == _GOOGLE and device in _CHIPS


def num_available_devices() -> int:
    """The TPU chips of this host that the device could use.

    It does not start the runtime: Lightning asks in every program, and before it starts workers.
    """
    is_allowed = _settings.text("PJRT_DEVICE").upper() in ("", "TPU")
    if not is_allowed or importlib.util.find_spec("libtpu") is None:
        return 0
    return sum(map(_is_chip, _PCI_DEVICES.glob("*")))


def get_tpu_env() -> dict[str, str]:
    """`TYPE` is the kind of device, by which Lightning looks up its peak speed."""
    return {"TYPE": _client.device().device_kind.removeprefix("TPU ").replace(" lite", "litepod")}
