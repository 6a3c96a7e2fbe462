"""Emulates an accelerator on the CPU.

An emulated platform is the real one with three things swapped: the client, the calls of libraries
such as cuDNN, and the memory, which is the host's but has a limit and is reached only by copies.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from torch.utils.dlpack import DLDeviceType

from torch_xlaplugin._lowering import selection
from torch_xlaplugin._lowering.passes.recomputation import HOST_MEMORY
from torch_xlaplugin._runtime.platforms import cuda, gpus
from torch_xlaplugin._runtime.platforms.base import (
    Memory,
    Options,
    Platform,
    Properties,
    free_if_short,
)
from torch_xlaplugin._runtime.platforms.cpu import CPU
from torch_xlaplugin._runtime.platforms.tpu import Tpu


class Emulated(Platform):
    is_emulated = True
    # Whether it enforces the memory limit, and refuses to share buffers through DLPack.
    is_strict = True

    def __init__(self, real: Properties) -> None:
        self._real, self._peak = real, 0

    def __str__(self) -> str:
        return f"{self.name} (emulated on the CPU)"

    @property
    def hardware(self) -> Platform:
        return CPU

    def start(self, device: Any) -> None:
        self._limit = int(self._real.total_memory * cuda.memory_fraction())
        capability = 10 * self._real.major + self._real.minor
        selection.emulated[CPU.backend] = selection.Target(self.backend, capability, True)

    def kind_of(self, device: Any) -> str:
        return self.properties(0).name

    def properties(self, index: int) -> Properties:
        return self._real._replace(name=f"{self._real.name} (emulated)")

    def compile_options(self, devices: int, deterministic: bool) -> Options:
        """The CPU's compiler checks the accelerator's options, and then ignores them."""
        theirs = super().compile_options(devices, deterministic)
        return {**theirs, **CPU.compile_options(devices, deterministic)}

    def autotuning_options(self, folder: Callable[[], Path | None], readonly: bool) -> Options:
        return {}

    def library_versions(self) -> Sequence[object]:
        return [self._real.name]

    def to_device(self, array: np.ndarray, device: Any) -> jax.Array:
        return jax.device_put(array.copy(), device)  # The CPU's client would use it in place.

    def to_host(self, buffer: jax.Array | np.ndarray) -> np.ndarray:
        return np.array(buffer, order="C")

    def lock_pages(self, device: Any, address: int, size: int) -> None:
        pass

    def unlock_pages(self, device: Any, address: int) -> None:
        pass

    def dlpack_device(self, device: Any) -> tuple[DLDeviceType, int] | None:
        return None if self.is_strict else CPU.dlpack_device(device)

    def memory(self, device: Any) -> Memory:
        used = sum(
            math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            for array in device.client.live_arrays()
            if device in array.sharding.device_set and array.sharding.memory_kind != HOST_MEMORY
        )
        self._peak = max(self._peak, used)
        return Memory(used, self._peak, self._limit)

    def free_if_too_little(self, device: Any, more: int, held: int = 0) -> int | None:
        if self.is_strict:
            used = max(self.memory(device).used, held)
            if (free := free_if_short(self._limit, used, more)) is not None:
                return free
            self._peak = max(self._peak, used + more)
        return CPU.free_if_too_little(device, more, held)


class EmulatedCuda(Emulated, cuda.Cuda):
    def __init__(self, gpu: gpus.Gpu) -> None:
        major, minor = divmod(gpu.capability, 10)
        memory, cache = gpu.memory_mib << 20, gpu.l2_mib << 20
        super().__init__(Properties(gpu.name, memory, gpu.multiprocessors, major, minor, cache))


class EmulatedTpu(Emulated, Tpu):
    def __init__(self) -> None:
        super().__init__(Properties("TPU v5 lite", 16 << 30))
