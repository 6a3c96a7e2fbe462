"""Calls a JAX function as part of the step."""

from torch_xlaplugin._jax_calls.call import call_jax

__all__ = ["call_jax"]
