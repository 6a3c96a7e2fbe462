"""Which of its host's GPUs a rank takes."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from torch_xlaplugin._base import settings


class Seat(NamedTuple):
    """Ranks with equal seats see the same GPUs."""

    host: str
    visible: str


def seat() -> Seat:
    return Seat(socket.gethostname(), settings.text("CUDA_VISIBLE_DEVICES"))


def gpus_of(rank: int, seats: Sequence[Seat], takes_many: bool) -> list[int] | None:
    """By their positions among those that this process sees. None stands for all of them."""
    sharers = [other for other, theirs in enumerate(seats) if theirs == seats[rank]]
    given = settings.number("LOCAL_RANK", least=0)
    if takes_many and len(sharers) == 1:
        return None
    position = sharers.index(rank) if given is None else given
    # A scheduler that shows each rank only its own GPUs still numbers the ranks across the host.
    listed = [name for name in seats[rank].visible.split(",") if name.strip()]
    return [position % len(listed) if listed else position]
