"""Forms that reach cuBLAS and cuDNN, or that save a GPU kernels."""
