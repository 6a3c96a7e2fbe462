"""What Lightning asks about TPUs. On any other platform the answer is that there are none."""

from torch_xlaplugin._runtime import client as _client
from torch_xlaplugin._runtime.platforms import TPU as _TPU

__all__ = ["get_tpu_env", "num_available_devices"]


def num_available_devices() -> int:
    """The TPU chips of this host that the device could use.

    It does not start the runtime: Lightning asks in every script, and before it starts workers.
    """
    return _TPU.chips(_client.requested())


def get_tpu_env() -> dict[str, str]:
    """`TYPE` is the kind of device, by which Lightning looks up its peak speed."""
    return {"TYPE": _client.device_kind().removeprefix("TPU ").replace(" lite", "litepod")}
