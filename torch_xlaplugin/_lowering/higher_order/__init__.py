"""Operators that take a function: control flow, compiled regions and JAX functions."""
