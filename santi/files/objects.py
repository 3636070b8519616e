"""The `santi://SOUL/STRAND/KEY` store: one plain file for each object."""

import builtins
import errno
import glob
import os
import re
import stat
import tempfile
import threading
from collections.abc import AsyncIterable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, BinaryIO

import trio
from msgspec import Struct

from santi.files.trees import make_directories, open_regular, remove_tree, validate_id
from santi_estate.errors import ConflictError, InvalidError, NotFoundError, UnavailableError
from santi_estate.ids import Timestamp, format_timestamp

MAX_KEY_BYTES = 1024
MAX_KEY_PARTS = 32
_BATCH_BYTES = 256 * 1024
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# The errnos for a path that is missing or has an unexpected file type.
_FILE_TYPE_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO}


class ObjectInfo(Struct, frozen=True, gc=False):
    uri: str
    key: str
    bytes: int
    updated: Timestamp


class ObjectStore:
    """Paths are traversed by descriptor, so even a concurrently created symlink is not followed."""

    def __init__(self, runtime_root: Path) -> None:
        self._root = runtime_root / "buckets"
        self._partial_directory = self._root / ".partial"
        # Prevents a delete from pruning the directory that a put is about to move its file into.
        self._directory_lock = threading.Lock()
        self._has_write_error = False

    async def put(
        self, soul: str, strand: str, key: str, chunks: AsyncIterable[bytes]
    ) -> ObjectInfo:
        """Store or replace an object, durable on return. A failed or cancelled put leaves none."""
        try:
            return await self._write_object(soul, strand, key, chunks)
        except UnavailableError:
            self._has_write_error = True
            raise

    async def is_rejecting_writes(self) -> bool:
        """True from a put that failed with a disk error until a probe write succeeds."""
        if self._has_write_error:
            with suppress(OSError), self.open_temporary_file() as file:
                await trio.to_thread.run_sync(_write_all, file.fileno(), bytearray(_BATCH_BYTES))
                self._has_write_error = False
        return self._has_write_error

    async def _write_object(
        self, soul: str, strand: str, key: str, chunks: AsyncIterable[bytes]
    ) -> ObjectInfo:
        parts = _build_path_parts(soul, strand, key)
        with _translate_os_errors(key, writing=True):
            descriptor, partial_path = tempfile.mkstemp(
                dir=make_directories(self._partial_directory)
            )
        try:
            batch = bytearray()
            async for chunk in chunks:
                batch += chunk
                if len(batch) >= _BATCH_BYTES:
                    with _translate_os_errors(key, writing=True):
                        await trio.to_thread.run_sync(_write_all, descriptor, batch)
            with _translate_os_errors(key, writing=True):
                await trio.to_thread.run_sync(
                    self._commit_file, descriptor, batch, partial_path, parts
                )
            return _build_object_info(soul, strand, key, os.fstat(descriptor))
        finally:
            os.close(descriptor)
            with suppress(FileNotFoundError):
                os.unlink(partial_path)

    def open(self, soul: str, strand: str, key: str) -> BinaryIO:
        """Open an object. A later put or delete does not affect the file. The caller closes it."""
        *directory_names, name = _build_path_parts(soul, strand, key)
        with _translate_os_errors(key), ExitStack() as stack:
            return open_regular(name, dir_fd=self._open_directories(stack, directory_names)[-1])

    def list(
        self, soul: str, strand: str, *, prefix: str = "", after: str | None = None, limit: int
    ) -> builtins.list[ObjectInfo]:
        """Objects in key order, starting past the key `after`. Blocking."""
        directory_names = [validate_id(soul, "soul"), validate_id(strand, "strand")]
        with suppress(NotFoundError), _translate_os_errors(prefix), ExitStack() as stack:
            bucket = self._open_directories(stack, directory_names)[-1]
            entries = stack.enter_context(closing(_walk_objects(bucket, "", prefix, after or "")))
            return [
                _build_object_info(soul, strand, key, status)
                for key, status in islice(entries, limit)
            ]
        return []

    def delete(self, soul: str, strand: str, key: str) -> None:
        """Remove an object, durably, or raise Missing. Blocking."""
        *directory_names, name = _build_path_parts(soul, strand, key)
        with _translate_os_errors(key), ExitStack() as stack:
            with self._directory_lock:
                descriptors = self._open_directories(stack, directory_names)
                os.unlink(name, dir_fd=descriptors[-1])
                # An empty directory would conflict with an object of the same name.
                with suppress(OSError):
                    while len(directory_names) > 1:
                        os.rmdir(directory_names.pop(), dir_fd=descriptors[-2])
                        descriptors.pop()
            os.fsync(descriptors[-1])

    def remove_strand(self, soul: str, strand: str) -> None:
        """Remove all objects of `strand`. Blocking."""
        bucket = self.get_soul_directory(soul) / validate_id(strand, "strand")
        if not bucket.parent.is_symlink():
            remove_tree(bucket)

    def get_soul_directory(self, soul: str) -> Path:
        """Return the directory that contains the buckets of `soul`."""
        return self._root / validate_id(soul, "soul")

    def list_buckets(self) -> Iterator[tuple[str, str]]:
        """Yield the soul and strand of each bucket directory. Blocking."""
        for path in glob.iglob("*/*/", root_dir=self._root):
            soul, strand, _ = path.split("/")
            yield soul, strand

    def remove_partial_files(self) -> None:
        """Remove partial files left by a crash. Call at boot, before any put. Blocking."""
        remove_tree(self._partial_directory)

    def open_temporary_file(self) -> IO[bytes]:
        """Open an unnamed file on the store's file system, deleted when it is closed."""
        return tempfile.TemporaryFile(dir=make_directories(self._partial_directory))

    def _commit_file(
        self, descriptor: int, last_batch: bytearray, partial_path: str, parts: Sequence[str]
    ) -> None:
        _write_all(descriptor, last_batch)
        os.fsync(descriptor)
        with ExitStack() as stack:
            with self._directory_lock:
                descriptors = self._open_directories(stack, parts[:-1], create=True)
                os.replace(partial_path, parts[-1], dst_dir_fd=descriptors[-1])
            # Any ancestor directory may have just been created, by this put or a concurrent one.
            for directory in (*reversed(descriptors), _open_directory(stack, "..", descriptors[0])):
                os.fsync(directory)

    def _open_directories(
        self, stack: ExitStack, directory_names: Sequence[str], *, create: bool = False
    ) -> builtins.list[int]:
        """Open the root and each nested directory. `stack` closes the returned descriptors."""
        descriptors = [_open_directory(stack, f"{self._root}/.", None)]
        for directory_name in directory_names:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(directory_name, 0o700, dir_fd=descriptors[-1])
            descriptors.append(_open_directory(stack, directory_name, descriptors[-1]))
        return descriptors


def _open_directory(stack: ExitStack, name: str, parent: int | None) -> int:
    descriptor = os.open(name, _DIRECTORY_FLAGS, dir_fd=parent)
    stack.callback(os.close, descriptor)
    return descriptor


def _build_path_parts(soul: str, strand: str, key: str) -> list[str]:
    if not _is_key(key):
        raise InvalidError(
            f"{key[:80]!r} is not an object key: use up to {MAX_KEY_PARTS} names joined by '/', "
            f"each of 1 to 255 bytes and neither '.' nor '..', in at most {MAX_KEY_BYTES} bytes "
            "with no control characters",
            field="key",
        )
    return [validate_id(soul, "soul"), validate_id(strand, "strand"), *key.split("/")]


def _is_key(key: str) -> bool:
    if _UNPRINTABLE.search(key) or len(encoded := key.encode()) > MAX_KEY_BYTES:
        return False
    names = encoded.split(b"/")
    return len(names) <= MAX_KEY_PARTS and all(
        name not in (b"", b".", b"..") and len(name) <= 255 for name in names
    )


def _walk_objects(
    directory: int, base: str, prefix: str, after: str
) -> Generator[tuple[str, os.stat_result]]:
    # With a trailing slash, a directory sorts exactly where the keys inside it do.
    with os.scandir(directory) as entries:
        names = sorted(e.name + "/" * e.is_dir(follow_symlinks=False) for e in entries)
    for name in names:
        key = base + name
        with suppress(FileNotFoundError, NotADirectoryError), ExitStack() as stack:
            if name.endswith("/"):
                matches = key.startswith(prefix) or prefix.startswith(key)
                if matches and (key > after or after.startswith(key)) and _is_key(key[:-1]):
                    yield from _walk_objects(
                        _open_directory(stack, name[:-1], directory), key, prefix, after
                    )
            elif key > after and key.startswith(prefix) and _is_key(key):
                status = os.stat(name, dir_fd=directory, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    yield key, status


def _write_all(descriptor: int, batch: bytearray) -> None:
    while batch:
        del batch[: os.write(descriptor, batch)]


def _build_object_info(soul: str, strand: str, key: str, status: os.stat_result) -> ObjectInfo:
    uri = f"santi://{soul}/{strand}/{key}"
    return ObjectInfo(uri, key, status.st_size, format_timestamp(status.st_mtime))


@contextmanager
def _translate_os_errors(key: str, *, writing: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _FILE_TYPE_ERRNOS:
            raise UnavailableError(
                f"the object store cannot be used ({error.strerror}): check the server's disk"
            ) from None
        if writing:
            raise ConflictError(
                f"{key!r} requires one name to be both an object and a directory of objects: "
                "choose another key, or delete the conflicting objects",
                field="key",
            ) from None
        raise NotFoundError(
            f"there is no object {key!r} in this strand: check the key", field="key"
        ) from None
