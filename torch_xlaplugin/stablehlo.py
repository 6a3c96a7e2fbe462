"""`torch.export` programs as portable StableHLO, which can be called, saved and loaded."""

from torch_xlaplugin._export.graph_module import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
    save_as_stablehlo,
    save_torch_model_as_stablehlo,
)
from torch_xlaplugin_loader import FORMAT_VERSION, FormatError

__all__ = [
    "FORMAT_VERSION",
    "FormatError",
    "StableHLOExportOptions",
    "StableHLOGraphModule",
    "exported_program_to_stablehlo",
    "save_as_stablehlo",
    "save_torch_model_as_stablehlo",
]
