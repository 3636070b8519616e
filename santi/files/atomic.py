"""Writing a file so that a crash leaves either the old contents or the new."""

import os
import tempfile
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from santi_estate.storage.disk import sync_directory

_RENAME_LOCKS = tuple(threading.Lock() for _ in range(16))


def get_rename_lock(real_path: str) -> threading.Lock:
    """Return the lock that makes a comparison and a rename atomic among this server's threads."""
    return _RENAME_LOCKS[hash(real_path) % len(_RENAME_LOCKS)]


def write_atomic(
    path: Path, data: bytes, rename_guard: AbstractContextManager[None] | None = None
) -> None:
    """Replace `path` with a 0600 file, durable on return. Blocking; the directory must exist.

    `rename_guard` is entered around the rename, and may raise to prevent it.
    """
    descriptor, partial = tempfile.mkstemp(prefix=".partial-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        with rename_guard or nullcontext():
            os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    sync_directory(path.parent)
