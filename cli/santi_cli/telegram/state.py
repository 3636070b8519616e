"""The bridge's durable state: one JSON file per bot."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from santi_contract.http_client import CommandError


class Chat(Struct):
    label: str
    strand: str | None = None
    topic_id: int | None = None  # The forum topic of the latest message, which gets the replies.


class State(Struct):
    cursor: int = 0
    sent_counts: dict[str, int] = {}  # Messages sent for each turn event after `cursor`.
    chats: dict[int, Chat] = {}
    handled_updates: list[int] = []
    transcripts: dict[str, str] = {}  # By `file_unique_id`, until the update is handled.


class StateStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = trio.Lock()
        self.state = (
            msgspec.json.decode(path.read_bytes(), type=State) if path.exists() else State()
        )

    async def save_state(self) -> None:
        """Return once the current state is on disk."""
        async with self._lock:
            await trio.to_thread.run_sync(self._replace_file, msgspec.json.encode(self.state))

    def _replace_file(self, data: bytes) -> None:
        temporary_path = self._path.with_suffix(".tmp")
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._path)
        descriptor = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def open_state_store(directory: Path, bot_id: str) -> Iterator[StateStore]:
    """Lock the bot's state file against other processes, and load it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = directory / f"{bot_id}.json"
    with path.with_suffix(".lock").open("w") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            store = StateStore(path)
        except BlockingIOError:
            raise CommandError(f"Another `santi telegram` uses {path}. Stop it first.") from None
        except msgspec.DecodeError as error:
            raise CommandError(f"{path} is invalid: {error}. Restore or delete it.") from None
        yield store
