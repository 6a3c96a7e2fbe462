"""torch_xla's `flash_attention`, which diffusers needs in order to be imported."""

from torch_xlaplugin._compat.attention import flash_attention

__all__ = ["flash_attention"]
