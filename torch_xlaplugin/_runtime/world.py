"""This process's place in its job, from the variables that `launch` and torchrun set."""

from typing import NamedTuple

from torch_xlaplugin._base import settings


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


_fixed: World | None = None


def _from_environment() -> World:
    size = settings.number("WORLD_SIZE", least=1)
    if size in (None, 1) or not settings.text("RANK"):
        return World()
    rank = settings.number("RANK", least=0)
    assert rank is not None and size is not None
    if rank >= size:
        raise ValueError(f"RANK={rank} is outside a job of WORLD_SIZE={size} processes.")
    local_rank = settings.number("LOCAL_RANK", least=0) or 0
    return World(rank, size, local_rank, settings.number("LOCAL_WORLD_SIZE", least=1) or 1)


def current() -> World:
    return _fixed or _from_environment()


def fix() -> World:
    """Once the runtime has started, a change to the environment changes nothing."""
    global _fixed
    _fixed = current()
    return _fixed


def adopt(rank: int, size: int, is_one_host: bool) -> bool:
    """Takes a place that the environment does not give, unless it is too late. Says if it has."""
    global _fixed
    if _fixed or current().size > 1 or size == 1:
        return False
    local_rank = settings.number("LOCAL_RANK", least=0)
    if is_one_host:
        _fixed = World(rank, size, rank, size)
    else:
        _fixed = World(
            rank, size, local_rank or 0, settings.number("LOCAL_WORLD_SIZE", least=1) or 1
        )
    return True
