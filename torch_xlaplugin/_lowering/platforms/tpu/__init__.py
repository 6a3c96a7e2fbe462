"""A TPU runs the portable lowerings, and has none of its own yet."""
