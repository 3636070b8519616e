"""The mail and transcript indexes, and their background maintenance."""

import logging
import os
from pathlib import Path
from typing import NoReturn

import trio

from santi.concurrency.heap import trim_heap
from santi.concurrency.idle import pause_while_busy, wait_until_idle
from santi.search.mail_index import MailIndex
from santi.search.transcripts import TranscriptIndex
from santi_estate.errors import SantiError, UnavailableError
from santi_estate.integrity.committer import Estate
from santi_estate.mail.members import StrandRemoved

_DEBOUNCE_SECONDS = 1.0
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 60.0, 3600.0
_MIN_FREE_MIB = 256  # Indexing in idle time leaves this much disk space to the estate.
_log = logging.getLogger(__name__)


class SearchService:
    """No index file is opened until the first mail message, timeline entry or search."""

    def __init__(self, estate: Estate, directory: Path) -> None:
        self._directory = directory
        self.mail = MailIndex(estate, directory)
        self.transcripts = TranscriptIndex(estate, directory)
        self._work_available = trio.Event()
        self._mail_changed = self._strands_ended = False

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._apply_urgent_changes)
            nursery.start_soon(self._index_transcripts_when_idle)
            task_status.started()

    async def _index_transcripts_when_idle(self) -> NoReturn:
        """Retry a failure with exponential backoff, and log only the first of a series."""
        retry_seconds = 0.0
        while True:
            await self.transcripts.wait_for_changes()
            await trio.sleep(retry_seconds or _DEBOUNCE_SECONDS)
            await wait_until_idle()
            try:
                await self.transcripts.process_backlog(self._wait_for_resources)
            except Exception as error:  # The index is optional, so no failure stops the server.
                if not retry_seconds:
                    is_expected = isinstance(error, SantiError | OSError)
                    _log.warning(
                        "Transcript indexing is paused: %s", error, exc_info=not is_expected
                    )
                retry_seconds = min(2 * retry_seconds or _MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS)
            else:
                retry_seconds = 0.0
                trim_heap()

    async def _wait_for_resources(self) -> None:
        await pause_while_busy()
        _require_free_space(self._directory)

    async def _apply_urgent_changes(self) -> NoReturn:
        """Index new mail, and delete ended strands from the transcript index, at any load."""
        last_failure = None
        while True:
            await self._work_available.wait()
            await trio.sleep(_DEBOUNCE_SECONDS)
            mail_changed, strands_ended = self._mail_changed, self._strands_ended
            self._work_available, self._mail_changed, self._strands_ended = (
                trio.Event(),
                False,
                False,
            )
            try:
                if strands_ended:
                    await self.transcripts.drop_ended()
                if mail_changed:
                    await self.mail.update_index()
            except SantiError as error:
                if error.message != last_failure:
                    _log.warning("%s", error.message)
                last_failure = error.message
            else:
                last_failure = None

    def on_mail_changed(self, _: object) -> None:
        self._mail_changed = True
        self._work_available.set()

    def on_strand_removed(self, signal: StrandRemoved) -> None:
        self.transcripts.schedule_removal(signal.strand, signal.successor_fork)
        self._strands_ended = True
        self._work_available.set()


def _require_free_space(directory: Path) -> None:
    status = os.statvfs(directory if directory.exists() else directory.parent)
    if status.f_bavail * status.f_frsize < _MIN_FREE_MIB * 2**20:
        raise UnavailableError(
            f"The file system of {directory} has less than {_MIN_FREE_MIB} MiB available. "
            "Free some space."
        )
