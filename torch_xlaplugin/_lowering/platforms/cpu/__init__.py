"""Calls of ATen's kernels and of our own from inside a program, where XLA:CPU is slow."""
