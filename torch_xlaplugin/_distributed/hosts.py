"""Where the processes wait for each other on the host: at a rendezvous, and at their exit."""

import atexit
import json
import sys
import traceback

import jax

from torch_xlaplugin._distributed import collectives
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin._runtime import client, peers

has_failed = False  # The launcher sets this until the rank's function has finished cleanly.


def rendezvous(tag: str, payload: bytes, group: peers.Group) -> list[bytes]:
    collectives.start_pending()
    heading = json.dumps(tag).encode()
    messages = [m.partition(b"\n") for m in peers.exchange(heading + b"\n" + payload, group)]
    if any(theirs != heading for theirs, _, _ in messages):
        tags = {rank: json.loads(m[0]) for rank, m in zip(group, messages, strict=True)}
        raise RuntimeError(f"The ranks have reached different rendezvous: {tags}.")
    return [body for _, _, body in messages]


def leave() -> None:
    """Starts pending collectives, waits for all ranks, and raises any error of the last steps."""
    collectives.start_pending()
    peers.leave()
    if client.is_started():
        executor.wait()
        jax.distributed.shutdown()


@atexit.register
def _at_exit() -> None:
    if not peers.is_connected():
        return
    # The interpreter sets this when it prints an uncaught exception.
    if has_failed or getattr(sys, "last_value", None) is not None:
        peers.abort()
    try:
        leave()
    except BaseException:
        peers.abort(traceback.format_exc())
