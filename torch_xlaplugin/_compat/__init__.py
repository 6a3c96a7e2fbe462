"""The implementations of the names that exist only for scripts written for torch_xla."""
