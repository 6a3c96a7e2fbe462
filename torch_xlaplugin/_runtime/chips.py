"""Which of its host's GPUs a rank takes."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from torch_xlaplugin._base import settings


class GpuView(NamedTuple):
    """A rank's host and its CUDA_VISIBLE_DEVICES. Ranks with equal views see the same GPUs."""

    host: str
    visible: str


def own_view() -> GpuView:
    return GpuView(socket.gethostname(), settings.text("CUDA_VISIBLE_DEVICES"))


def gpus_of(rank: int, views: Sequence[GpuView], takes_many: bool) -> list[int] | None:
    """The indices of the GPUs that `rank` takes, among those visible to it. None means all."""
    sharers = [other for other, theirs in enumerate(views) if theirs == views[rank]]
    given = settings.number("LOCAL_RANK", least=0)
    if takes_many and len(sharers) == 1:
        return None
    position = sharers.index(rank) if given is None else given
    # A scheduler that shows each rank only its own GPUs still numbers the ranks across the host.
    listed = [name for name in views[rank].visible.split(",") if name.strip()]
    return [position % len(listed) if listed else position]
