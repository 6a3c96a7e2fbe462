"""Corrects a GPU's approximate float32 quotients and roots."""

from torch_xlaplugin._lowering import numerics
from torch_xlaplugin._lowering.selection import replaces
from torch_xlaplugin_loader import _arithmetic

replaces(numerics.quotient, "cuda", None)(_arithmetic.quotient_on_cuda)
replaces(numerics.root, "cuda", None)(_arithmetic.root_on_cuda)
