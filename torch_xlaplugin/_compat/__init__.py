"""What exists only for torch_xla's scripts, and for other libraries."""
