"""The accelerator and strategies of the xla device, for scripts that import `pytorch_lightning`."""

import lightning_fabric as _fabric
import pytorch_lightning as _pl

from torch_xlaplugin._integrations import lightning as _lightning

__all__ = ["FabricXLAStrategy", "XLAAccelerator", "XLAStrategy"]

XLAAccelerator, _OneDevice, XLAStrategy, FabricXLAStrategy = _lightning.derive(
    _pl, _fabric, __name__
)
