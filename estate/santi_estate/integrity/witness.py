"""The witness: an estate's last commit number, kept where no restore or disk rollback reaches it.

It is a small file on a tmpfs, so it survives a crash of the process and not one of the host. Its
name includes the lineage, so a copy that runs on the same host has a witness of its own.

Any user can create names in /dev/shm. Witness directories therefore have a random suffix, which
cannot be taken in advance, and are trusted only by their owner and mode.

A sandboxed agent can write to /dev/shm too, so under the default roots the record is also kept in
the kernel keyring. The highest commit number counts: a forged file can only cause a hold.
"""

import fcntl
import hashlib
import logging
import os
import stat
import struct
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from santi_estate.integrity import keyring
from santi_estate.procfs import get_boot_id

ROOT_VARIABLE = "SANTI_WITNESS_ROOT"
_RECORD = struct.Struct("=Q36s")  # The commit number and the boot id.
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_log = logging.getLogger(__name__)


class WitnessState(Struct):
    commit_number: int = 0
    is_from_this_boot: bool = False
    is_locked: bool = False

    def merge_record(self, record: bytes) -> None:
        commit_number, boot_id = _RECORD.unpack(record)
        self.commit_number = max(self.commit_number, commit_number)
        self.is_from_this_boot |= boot_id == get_boot_id().encode()


class Witness:
    """The writer's side. It keeps one file in each usable root locked until exit."""

    def __init__(self, name: str, commit_number: int) -> None:
        self._resources = ExitStack()
        self._descriptors: list[int] = []
        self._boot_id = get_boot_id().encode()
        record, errors = _RECORD.pack(commit_number, self._boot_id), []
        for root in _list_roots():
            try:
                self._open_in_root(root, name, record)
            except OSError as error:
                errors.append(f"{root}: {error.strerror}")
        key_name = _build_key_name(name)
        self._key_name = key_name if key_name and keyring.write_value(key_name, record) else None
        if not (self._descriptors or self._key_name):
            _log.warning(
                "No witness can be written (%s), so pending work will be held after any crash. "
                "Set %s to a writable directory on a tmpfs.",
                "; ".join(errors),
                ROOT_VARIABLE,
            )

    def record_commit(self, commit_number: int) -> None:
        """Not through a mapping: an agent that truncates a file in /dev/shm would cause SIGBUS."""
        record = _RECORD.pack(commit_number, self._boot_id)
        for fd in self._descriptors:
            with suppress(OSError):  # Only a truncated file can fail, and it reads as missing.
                os.pwrite(fd, record, 0)
        if self._key_name:
            keyring.write_value(self._key_name, record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._descriptors.clear()
        self._key_name = None
        self._resources.close()

    def _open_in_root(self, root: Path, name: str, record: bytes) -> None:
        uid = os.geteuid()
        if not list(_open_directories(root, uid)):
            tempfile.mkdtemp(prefix=f"santi-{uid}-", dir=root)
        with closing(_open_directories(root, uid)) as directories:
            for directory in directories:
                fd = os.open(name, os.O_RDWR | os.O_CREAT | _FILE_FLAGS, 0o600, dir_fd=directory)
                self._resources.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # This allocates the page, so a full tmpfs cannot fail `record_commit`.
                os.pwrite(fd, record, 0)
                self._descriptors.append(fd)


def build_name(estate_id: str, lineage: str) -> str:
    return hashlib.sha256(f"{estate_id}/{lineage}".encode()).hexdigest()[:32]


def read_state(name: str, database_uid: int, *, probe_lock: bool) -> WitnessState:
    """Merge the witnesses of this user and of the estate's owner, for whom root may act.

    Only a writer may set `probe_lock`: the probe would make a starting server's lock fail.
    """
    state = WitnessState()
    if (key_name := _build_key_name(name)) and (
        record := keyring.read_value(key_name, _RECORD.size)
    ):
        state.merge_record(record)
    for root in _list_roots():
        for uid in {os.geteuid(), database_uid}:
            for directory in _open_directories(root, uid):
                with suppress(OSError, struct.error), ExitStack() as stack:
                    fd = os.open(name, os.O_RDONLY | _FILE_FLAGS, dir_fd=directory)
                    stack.callback(os.close, fd)
                    state.merge_record(os.read(fd, _RECORD.size))
                    state.is_locked |= probe_lock and _is_locked(fd)
    return state


def _build_key_name(name: str) -> str | None:
    """Return None with a configured root, which the sandbox makes read-only."""
    return None if os.environ.get(ROOT_VARIABLE, "").strip() else f"santi-witness:{name}"


def _list_roots() -> list[Path]:
    """Another user can fill /dev/shm, and a logout can empty it, so it is not the only default."""
    if configured := os.environ.get(ROOT_VARIABLE, "").strip():
        return [Path(configured).expanduser()]
    return [Path("/dev/shm"), Path(f"/run/user/{os.geteuid()}"), Path("/run/santi")]


def _open_directories(root: Path, uid: int) -> Generator[int]:
    """Yield a descriptor, valid for one iteration, of each private witness directory of `uid`."""
    for path in root.glob(f"santi-{uid}-*"):
        try:
            fd = os.open(path, _DIRECTORY_FLAGS)
        except OSError:
            continue
        try:
            status = os.fstat(fd)
            if status.st_uid == uid and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                yield fd
        finally:
            os.close(fd)


def _is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
