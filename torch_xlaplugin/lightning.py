"""The accelerator and strategies of the xla device, for scripts that import `lightning`."""

from lightning import fabric as _fabric
from lightning import pytorch as _pl

from torch_xlaplugin._integrations import lightning as _lightning

__all__ = ["FabricXLAStrategy", "XLAAccelerator", "XLAStrategy"]

XLAAccelerator, _OneDevice, XLAStrategy, FabricXLAStrategy = _lightning.derive(
    _pl, _fabric, __name__
)
