"""Where torch_xla's training scripts find `checkpoint_module`."""

from torch_xlaplugin._compat.checkpointing import checkpoint_module

__all__ = ["checkpoint_module"]
