"""Planners with which `torch.distributed.checkpoint` writes and reads a process's own shards."""

from torch_xlaplugin._distributed.planners import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer

__all__ = ["SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
