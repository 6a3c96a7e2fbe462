"""Loaders that put batches on the device ahead of the loop; usually imported as `pl`."""

from torch_xlaplugin._compat.loaders import MpDeviceLoader, ParallelLoader

__all__ = ["MpDeviceLoader", "ParallelLoader"]
