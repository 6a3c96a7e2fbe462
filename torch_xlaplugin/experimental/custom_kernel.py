"""What torch_xla does with a Pallas kernel. diffusers cannot be imported without it."""

from torch_xlaplugin._compat.attention import flash_attention

__all__ = ["flash_attention"]
