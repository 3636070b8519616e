"""Creates, opens and removes paths that a soul's shell may have modified."""

import errno
import os
import re
import shutil
import stat
from pathlib import Path
from typing import BinaryIO

from santi_estate.errors import InvalidError
from santi_estate.ids import new_id
from santi_estate.storage.disk import sync_directory

_ID_PATTERN = re.compile(r"[^./\x00-\x1f\ud800-\udfff][^/\x00-\x1f\ud800-\udfff]{0,254}")
_MAX_RELATIVE_PATH_BYTES = 512


def validate_id(value: str, field: str) -> str:
    """Return `value` if it is safe as one directory name. Otherwise raise `InvalidError`."""
    if not _ID_PATTERN.fullmatch(value):
        raise InvalidError(f"{value[:80]!r} is not the id of a {field}", field=field)
    return value


def make_directories(path: Path, *, durable: bool = False) -> Path:
    """Make `path` and its missing parents, all 0700. `durable` syncs each new name."""
    missing, directory = [], path
    while not directory.is_dir() and directory != directory.parent:
        missing.append(directory)
        directory = directory.parent
    for directory in reversed(missing):
        directory.mkdir(0o700, exist_ok=True)
        if durable:
            sync_directory(directory.parent)
    return path


def resolve_within_root(root: str | Path, path: str | Path) -> Path | None:
    """Return `path` with symlinks resolved, or None if the result is outside `root`."""
    resolved = Path(os.path.realpath(path))
    return resolved if resolved.is_relative_to(os.path.realpath(root)) else None


def open_regular(path: str | Path, *, dir_fd: int | None = None) -> BinaryIO:
    """Open a plain file. A symlink, FIFO, device or directory raises OSError, without waiting."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=dir_fd)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.ENOENT, "Not a regular file")
    return open(descriptor, "rb")


def remove_tree(path: Path) -> None:
    """Remove `path` if it exists, including read-only directories. Symlinks are not followed."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        pending = [path]
        while pending:
            directory = pending.pop()
            directory.chmod(0o700)
            # `rmtree` recurses and path length is limited, so deep directories move to the top.
            if len(bytes(directory)) > len(bytes(path)) + _MAX_RELATIVE_PATH_BYTES:
                directory = directory.rename(path / new_id("deep"))
            with os.scandir(directory) as entries:
                pending += (Path(each) for each in entries if each.is_dir(follow_symlinks=False))
        shutil.rmtree(path)
