"""This process's place in its job, from the variables that `launch` and torchrun set."""

from typing import NamedTuple

from torch_xlaplugin._base import settings


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


_fixed: World | None = None


def _with_local_rank(rank: int, size: int) -> World:
    local_rank = settings.number("LOCAL_RANK", least=0) or 0
    return World(rank, size, local_rank, settings.number("LOCAL_WORLD_SIZE", least=1) or 1)


def _from_environment() -> World:
    size = settings.number("WORLD_SIZE", least=1) or 1
    if size == 1 or (rank := settings.number("RANK", least=0)) is None:
        return World()
    if rank >= size:
        raise ValueError(f"RANK={rank} is outside a job of WORLD_SIZE={size} processes.")
    return _with_local_rank(rank, size)


def current() -> World:
    return _fixed or _from_environment()


def fix() -> World:
    """Freezes this process's rank, so that later changes to the environment have no effect."""
    global _fixed
    _fixed = current()
    return _fixed


def adopt(rank: int, size: int, is_one_host: bool) -> bool:
    """Takes this rank and returns True, unless one is frozen or set in the environment."""
    global _fixed
    if _fixed or current().size > 1 or size == 1:
        return False
    _fixed = World(rank, size, rank, size) if is_one_host else _with_local_rank(rank, size)
    return True
