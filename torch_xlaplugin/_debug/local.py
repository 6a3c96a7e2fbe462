"""The capture that a process makes of itself."""

import atexit
import os
import socket
from pathlib import Path

from torch_xlaplugin._debug import profiles

_started: list[tuple[profiles.Capture, Path, int]] = []


def start(logdir: str | os.PathLike[str]) -> None:
    folder = profiles.writable_folder(logdir)
    _started.append((profiles.Capture(), folder, os.getpid()))


def stop() -> Path:
    if not _started:
        raise RuntimeError("There is no trace to stop: call start_trace first.")
    running, folder, _ = _started.pop()
    files = {f"{socket.gethostname()}.{name}": data for name, data in running.stop().items()}
    folder.mkdir(parents=True, exist_ok=True)
    return profiles.save(folder, files)


@atexit.register
def _stop_forgotten_trace() -> None:
    if _started and _started[-1][2] == os.getpid():
        stop()
