"""Lowerings that reach cuBLAS and cuDNN, or that launch fewer GPU kernels."""
