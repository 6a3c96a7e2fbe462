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


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is machine code, so nobody else may have been able to write it."""
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022


class DiskCache:
    def __init__(self) -> None:
        self._moved_to: Path | None = None
        self.is_readonly = False
        self._headroom = 0  # Bytes that may be stored before the folder is measured again.

    def configure(self, path: str | os.PathLike[str], readonly: bool) -> None:
        given = Path(path).expanduser().absolute()
        if os.path.isfile(given):
            raise NotADirectoryError(f"The compile cache needs a folder, but {given} is a file.")
        self._moved_to, self.is_readonly, self._headroom = given, readonly, 0

    def folder(self) -> Path:
        if self._moved_to:
            return self._moved_to
        if given := settings.text("XLA_PERSISTENT_CACHE_PATH"):
            return Path(given).expanduser()
        return build.cache_folder() / "programs"

    def autotuning_folder(self, version: str) -> Path | None:
        """Where XLA notes the fastest kernel of each matmul and convolution. None if unusable."""
        path = self.folder() / _AUTOTUNING / version
        with contextlib.suppress(OSError):
            for each in () if self.is_readonly else (self.folder(), path.parent, path):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            access = os.R_OK if self.is_readonly else os.W_OK
            if _is_trusted(path.stat()) and os.access(path, access):
                return path.absolute()
        return None

    def load(self, key: str) -> bytes | None:
        path = self.folder() / f"{key}{_SUFFIX}"
        try:
            with path.open("rb") as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                digest, payload = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        if digest != hashlib.sha256(key.encode() + payload).digest():
            return None
        if not self.is_readonly:
            with contextlib.suppress(OSError):
                path.touch()
        return payload

    def store(self, key: str, payload: bytes) -> None:
        if self.is_readonly or len(payload) > MAX_BYTES:
            return
        with contextlib.suppress(OSError, RuntimeError):
            self.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(self.folder() / f"{key}{_SUFFIX}", disposable=True) as file:
                file.write(hashlib.sha256(key.encode() + payload).digest() + payload)
            self._evict_if_due(len(payload))

    def _evict_if_due(self, stored_bytes: int) -> None:
        """Removes the entries that were used longest ago, and never a file that is not ours."""
        self._headroom -= stored_bytes
        if self._headroom >= 0:
            return
        # Listing the folder is slow, so each visit makes room for the next stores too.
        self._headroom = MAX_BYTES // 32
        programs = (path for path in self.folder().iterdir() if _OURS.fullmatch(path.name))
        tunings = self.folder().glob(f"{_AUTOTUNING}/*/*.textproto")
        entries = [(path.stat(), path) for path in (*programs, *tunings)]
        room = MAX_BYTES - self._headroom
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)
