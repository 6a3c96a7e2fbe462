"""Loaders that put batches on the device ahead of the loop."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_xlaplugin._compat import moving
from torch_xlaplugin._executor import steps
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._torch import device_module

_END = object()


def _read_ahead(batches: Iterator[Any], depth: int) -> Iterator[Any]:
    """Each task takes one batch, so a loop that is left early leaves no thread waiting."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="xla-loader")
    try:
        coming = deque(thread.submit(next, batches, _END) for _ in range(depth))
        while (batch := coming.popleft().result()) is not _END:
            coming.append(thread.submit(next, batches, _END))
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


class MpDeviceLoader:
    """Gives the batches of `loader` on the device, and ends the step after each.

    `device_prefetch_size` batches are read and sent ahead, on a thread. A loader that has a
    `state_dict` is not read ahead, since its position would no longer be the loop's.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str,
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 4,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        device_module.checked_index(device)
        if batches_per_execution < 1 or device_prefetch_size < 0:
            raise ValueError(
                f"batches_per_execution={batches_per_execution} must be at least 1, and "
                f"device_prefetch_size={device_prefetch_size} at least 0."
            )
        self._loader = loader
        self._device = device
        self._batches_per_execution = batches_per_execution
        self._depth = 0 if hasattr(loader, "state_dict") else device_prefetch_size
        self._parallel_loader_kwargs = {"input_sharding": input_sharding}  # transformers edits it.

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """Forwards public attributes, such as `dataset` and `sampler`, to the wrapped loader."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        sharding = self._parallel_loader_kwargs["input_sharding"]
        sent = (moving.to_device(batch, sharding) for batch in self._loader)
        return self._as_steps(_read_ahead(sent, self._depth) if self._depth else sent)

    def _as_steps(self, batches: Iterator[Any]) -> Iterator[Any]:
        executor.run_pending()
        count = 0
        for count, batch in enumerate(batches, 1):
            yield batch
            if count % self._batches_per_execution == 0:
                steps.sync()
        if count % self._batches_per_execution:
            steps.sync()


class ParallelLoader:
    """The older interface to `MpDeviceLoader`. `devices` must list exactly one device."""

    def __init__(
        self, loader: Iterable[Any], devices: Sequence[torch.device | str], **options: Any
    ) -> None:
        if len(devices) != 1:
            raise ValueError(f"A process has one xla device, but the loader got {len(devices)}.")
        self._loader = MpDeviceLoader(loader, devices[0], **options)

    def per_device_loader(self, device: torch.device | str) -> MpDeviceLoader:
        """The `MpDeviceLoader` for `device`."""
        device_module.checked_index(device)
        return self._loader
