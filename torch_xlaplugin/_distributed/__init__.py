"""Many devices: launching ranks, their collectives, and sharded tensors."""
