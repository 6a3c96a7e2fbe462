"""Makes `torch_xla` and each of its modules another name for torch_xlaplugin's."""

import importlib.util
import sys

if not importlib.util.find_spec("torch_xlaplugin"):
    raise ModuleNotFoundError(
        "This torch_xla is another name for torch_xlaplugin, which is not installed. Run "
        "`pip install .` in its clone; it is on no package index.",
        name="torch_xlaplugin",
    )

import torch_xlaplugin

# Libraries compare this with torch_xla's releases. pyproject.toml names the same one.
torch_xlaplugin.__version__ = f"2.9.0+xlaplugin.{torch_xlaplugin.__version__}"
# The package's own finder then serves the submodules under this name too.
sys.modules[__name__] = torch_xlaplugin
