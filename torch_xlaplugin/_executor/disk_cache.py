"""Executables on disk, so that a second process compiles nothing.

An entry is the SHA-256 of its key and payload, then the payload. Entries are disposable: whatever
goes wrong with one costs a compile and nothing else.
"""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from torch_xlaplugin._base import build, files, settings

MAX_BYTES = 2 << 30

_SUFFIX = ".xla-program"
_AUTOTUNING = "xla-autotuning"
# An entry, or what a killed writer has left of one.
_OURS = re.compile(rf".*{_SUFFIX}|\.[0-9a-f]{{32}}\.[0-9a-f]{{8}}\.partial")
_DIGEST_BYTES = hashlib.sha256().digest_size

_moved_to: Path | None = None
_readonly = False
_headroom = 0  # Bytes that may be stored before the folder is measured again.


def configure(path: str | os.PathLike[str], readonly: bool) -> None:
    global _moved_to, _readonly, _headroom
    folder = Path(path).expanduser().absolute()
    if os.path.isfile(folder):
        raise NotADirectoryError(f"The compile cache needs a folder, but {folder} is a file.")
    _moved_to, _readonly, _headroom = folder, readonly, 0


def folder() -> Path:
    if _moved_to:
        return _moved_to
    if given := settings.text("XLA_PERSISTENT_CACHE_PATH"):
        return Path(given).expanduser()
    return build.cache_folder() / "programs"


def is_readonly() -> bool:
    return _readonly


def autotuning_folder(version: str) -> Path | None:
    """Where XLA keeps the fastest kernel of each product and convolution. None if it cannot."""
    path = folder() / _AUTOTUNING / version
    with contextlib.suppress(OSError):
        for each in () if _readonly else (folder(), path.parent, path):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_trusted(path.stat()) and os.access(path, os.R_OK if _readonly else os.W_OK):
            return path.absolute()
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is machine code, so nobody else may have been able to write it."""
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022


def load(key: str) -> bytes | None:
    path = folder() / f"{key}{_SUFFIX}"
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != hashlib.sha256(key.encode() + payload).digest():
        return None
    if not _readonly:
        with contextlib.suppress(OSError):
            path.touch()
    return payload


def store(key: str, payload: bytes) -> None:
    if _readonly or len(payload) > MAX_BYTES:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(folder() / f"{key}{_SUFFIX}", disposable=True) as file:
            file.write(hashlib.sha256(key.encode() + payload).digest() + payload)
        _evict_if_due(len(payload))


def _evict_if_due(stored_bytes: int) -> None:
    """Removes the entries that were used longest ago, and never a file that is not ours."""
    global _headroom
    _headroom -= stored_bytes
    if _headroom >= 0:
        return
    # Listing the folder is slow, so each visit makes room for the next stores too.
    _headroom = MAX_BYTES // 32
    programs = (path for path in folder().iterdir() if _OURS.fullmatch(path.name))
    tunings = folder().glob(f"{_AUTOTUNING}/*/*.textproto")
    entries = [(path.stat(), path) for path in (*programs, *tunings)]
    room = MAX_BYTES - _headroom
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
