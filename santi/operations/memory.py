"""Reading and replacing a soul's MEMORY.md, which its agents may write concurrently."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio
from msgspec import Struct

from santi.files.atomic import get_rename_lock, write_atomic
from santi.files.trees import make_directories, open_regular
from santi.files.workspaces import MEMORY_FILE
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_estate.errors import ConflictError, TooLargeError
from santi_estate.records.souls import require_live_soul

_MAX_MEMORY_BYTES = 1024 * 1024


class SoulMemory(Struct):
    text: str
    version: str


class MemoryUpdate(Struct):
    text: str
    expected_version: str


async def get_soul_memory(runtime: Runtime, principal: Principal, soul_id: str) -> SoulMemory:
    """Return the soul's MEMORY.md. A missing file has an empty `text`."""
    return await trio.to_thread.run_sync(_read_memory, _get_memory_path(runtime, soul_id))


async def replace_soul_memory(
    runtime: Runtime, principal: Principal, soul_id: str, params: MemoryUpdate
) -> SoulMemory:
    """Replace the soul's MEMORY.md. It is a conflict if the file changed after it was read."""
    data = params.text.encode()
    if len(data) > _MAX_MEMORY_BYTES:
        raise TooLargeError(f"`text` is over {_MAX_MEMORY_BYTES} bytes. Shorten it.", field="text")
    async with runtime.soul_remover.memory_write_lock:
        path = _get_memory_path(runtime, soul_id)
        await trio.to_thread.run_sync(_write_memory, path, data, params.expected_version)
    return _decode_memory(data)


def _get_memory_path(runtime: Runtime, soul_id: str) -> Path:
    with runtime.estate.read() as txn:
        soul = require_live_soul(txn, soul_id)
    return runtime.workspaces.get_soul_directory(soul.id) / MEMORY_FILE


def _decode_memory(data: bytes) -> SoulMemory:
    return SoulMemory(data.decode(), hashlib.sha256(data).hexdigest())


def _read_memory(path: Path) -> SoulMemory:
    """A symlink is not followed: an agent could point it at a file outside its sandbox."""
    if not os.path.lexists(path):
        return _decode_memory(b"")
    try:
        with open_regular(path) as file:
            data = file.read(_MAX_MEMORY_BYTES + 1)
        if len(data) <= _MAX_MEMORY_BYTES:
            return _decode_memory(data)
        problem = f"is over {_MAX_MEMORY_BYTES} bytes"
    except OSError:
        problem = "is not a readable regular file"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    raise ConflictError(f"{path} {problem}. Edit it on the server's host.")


def _write_memory(path: Path, data: bytes, expected_version: str) -> None:
    try:
        make_directories(path.parent, durable=True)
        write_atomic(path, data, _require_version(path, expected_version))
    except OSError as error:
        raise ConflictError(
            f"{path} could not be written ({error.strerror}). Fix that, and retry."
        ) from None


@contextmanager
def _require_version(path: Path, expected_version: str) -> Iterator[None]:
    with get_rename_lock(os.path.realpath(path)):
        if _read_memory(path).version != expected_version:
            raise ConflictError(
                "The memory has changed since `expected_version`. Read it again, and merge.",
                field="expected_version",
            )
        yield
