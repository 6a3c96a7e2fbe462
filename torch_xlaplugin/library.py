"""JAX lowerings for the operators that `torch.library` defines."""

from torch_xlaplugin._lowering.frontend.custom import register_lowering

__all__ = ["register_lowering"]
