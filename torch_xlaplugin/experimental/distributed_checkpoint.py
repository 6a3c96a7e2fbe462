"""Checkpoints of which each process writes and reads its own shards."""

from torch_xlaplugin._distributed.checkpoints import CheckpointManager
from torch_xlaplugin._distributed.planners import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
