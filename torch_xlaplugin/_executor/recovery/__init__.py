"""What becomes of tensors when a run fails or cannot start."""
