"""Writing a file so that a crash leaves either the old contents or the new."""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], disposable: bool = False) -> Iterator[IO[bytes]]:
    """Yields a stream whose contents replace `path` atomically if the block ends without an error.

    A user's file keeps its permissions and symbolic links, and is synced before it is renamed. A
    `disposable` file, such as a cache entry, is not synced, and only its owner can read it.
    """
    if not disposable and os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:  # A pipe or a device has no contents to keep.
            yield stream
        return
    target = Path(path) if disposable else Path(path).resolve()
    if not target.parent.is_dir():
        raise RuntimeError(f"Cannot save {path}: the folder {target.parent} does not exist.")
    partial = target.with_name(f".{target.name[:32]}.{secrets.token_hex(4)}.partial")
    opener = functools.partial(os.open, mode=0o600 if disposable else 0o666)
    try:
        with open(partial, "xb", opener=opener) as stream:
            if not disposable and target.exists():
                shutil.copymode(target, partial)
            yield stream
            if not disposable:
                stream.flush()
                os.fsync(stream.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
