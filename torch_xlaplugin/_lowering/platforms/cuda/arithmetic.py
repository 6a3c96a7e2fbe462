"""Corrects a GPU's approximate float32 quotients and roots."""

from torch_xlaplugin._lowering import arithmetic_guards
from torch_xlaplugin._lowering.selection import replaces
from torch_xlaplugin_loader import _arithmetic

replaces(arithmetic_guards.quotient, "cuda", None)(_arithmetic.quotient_on_cuda)
replaces(arithmetic_guards.root, "cuda", None)(_arithmetic.root_on_cuda)
