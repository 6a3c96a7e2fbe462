"""What the rest of the package may ask of a platform, with an accelerator's answers."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import torch
from torch.utils.dlpack import DLDeviceType

Options = Mapping[str, Any]
HOST_MEMORY = (DLDeviceType.kDLCPU, 0)


class Memory(NamedTuple):
    used: int
    peak: int
    limit: int


def free_if_short(limit: int, used: int, more: int) -> int | None:
    """The answer of `Platform.shortage`, for memory of which `used` bytes are taken."""
    return None if used + more <= limit else max(limit - used, 0)


class Platform:
    name: ClassVar[str]
    install_advice = ""

    # Whether programs run on the host's cores and in its memory, where ATen's kernels can too.
    is_host = False
    is_emulated = False
    # Whether a device that one process has opened is closed to the others.
    is_exclusive = False
    # Whether it can read pinned memory directly. It then has `lock_pages` and `unlock_pages`.
    locks_pages = False

    autocast_dtype = torch.bfloat16
    # The device type whose `torch.autocast` also applies to xla tensors.
    autocast_alias: str | None = None

    # What to add to the options if a compile fails, and what if it fails again.
    plainer_options: ClassVar[Options] = {}
    plainest_options: ClassVar[Options] = {}

    def __str__(self) -> str:
        return self.name

    @property
    def backend(self) -> str:
        """JAX's name for it."""
        return self.name.lower()

    @property
    def hardware(self) -> "Platform":
        """What really runs the programs."""
        return self

    def answers_to(self, name: str) -> bool:
        return name.strip().upper() == self.name

    def is_present(self) -> bool:
        """Whether this machine seems to have one. It does not start JAX."""
        raise NotImplementedError

    def configure(self, may_be_chosen: bool) -> None:
        """Comes before JAX starts, for every platform."""

    def start(self, device: Any) -> None:
        """Comes once JAX has started on this one."""

    def kind_of(self, device: Any) -> str:
        return device.device_kind

    def visible_devices(self) -> int | None:
        """Also those that are not open, where a process opens only the one that it needs."""
        return None

    def rank_variables(
        self, places: Sequence[Sequence[int]], hosts: int, count: int | None
    ) -> list[dict[str, str]]:
        """For each process that `launch` starts, its own. `places` has each device's position."""
        if count is not None and count > len(places):
            raise ValueError(
                f"nprocs={count} needs a device for each process, but there are {len(places)}. On "
                f"the CPU, set CPU_NUM_DEVICES={count}."
            )
        return [{}] * (count or len(places))

    def compile_options(self, devices: int, deterministic: bool) -> Options:
        # Left on, XLA skips roundings to half precision that eager makes, and GradScaler looks for.
        return {"xla_allow_excess_precision": False}

    def autotuning_options(self, folder: Callable[[], Path | None], readonly: bool) -> Options:
        """Those that keep the autotuner's results in a folder, which the call makes."""
        return {}

    def library_versions(self) -> Sequence[object]:
        """Of whatever, besides XLA, an executable depends on."""
        return ()

    def to_device(self, array: np.ndarray, device: Any) -> jax.Array:
        return jax.device_put(array, device)

    def to_host(self, buffer: jax.Array | np.ndarray) -> np.ndarray:
        return np.asarray(buffer, order="C")

    def lock_pages(self, device: Any, address: int, size: int) -> None:
        device.client.dma_map(address, size)

    def unlock_pages(self, device: Any, address: int) -> None:
        device.client.dma_unmap(address)

    def dlpack_device(self, device: Any) -> tuple[DLDeviceType, int] | None:
        """None if DLPack cannot describe its memory."""
        return None

    def memory(self, device: Any) -> Memory | None:
        """None if its allocator keeps no account."""
        stats = device.memory_stats() or {}
        if not stats.get("bytes_limit"):
            return None
        return Memory(stats["bytes_in_use"], stats["peak_bytes_in_use"], stats["bytes_limit"])

    def shortage(self, device: Any, more: int, held: int = 0) -> int | None:
        """The bytes that are free, if they are fewer than `more`.

        At least `held` bytes are in use by then, whatever the allocator says now.
        """
        memory = self.memory(device)
        return free_if_short(memory.limit, max(memory.used, held), more) if memory else None
