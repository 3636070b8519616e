"""The index of strands' timelines, with a cursor for each strand.

It is updated in slices, between which its lock is released. A search of one strand updates only
that strand and its ancestors. A wider search, like indexing in idle time, processes the `Backlog`.
"""

import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import trio

from santi.concurrency.pacing import STEP_SECONDS
from santi.search import transcript_batches as batches
from santi.search.database import BATCH_ROWS, Database, read_markers, write_markers
from santi.search.text import list_transcript_expressions
from santi.search.transcript_backlog import Backlog
from santi.search.transcript_batches import Batch, Cursor
from santi.search.transcript_query import Hit, query_hits
from santi_estate.ids import new_id
from santi_estate.integrity.committer import Estate
from santi_estate.records.strands import STRANDS, require_related_strand
from santi_estate.records.timeline import TIMELINE, EntryAppended
from santi_estate.storage.table import Txn

_SLICE_SECONDS = 0.1  # After this time, a slice reads no further batch.

type _Query = Callable[[], Awaitable[tuple[list[Hit], int]]]


class IndexingTimeoutError(Exception):
    """A search's `timeout_seconds` passed while the index was `percent` complete."""

    def __init__(self, percent: int) -> None:
        self.percent = percent


class TranscriptIndex:
    def __init__(self, estate: Estate, directory: Path) -> None:
        self._estate = estate
        self._database = Database(directory / "transcripts.sqlite", batches.SCHEMA)
        self._backlog = Backlog()
        # Admits one backlog slice at a time to the database's lock, so that a search of one
        # strand waits for one slice, however many wider searches are running.
        self._backlog_lock = trio.Lock()
        self._ended_ids: set[str] = set()
        self._purge_lock = trio.Lock()
        self._purge_call_count = 0
        self._purged_call_count = 0  # The calls that preceded the start of a completed purge.
        self._changed = trio.Event()
        self._changed.set()  # The estate may have changed since the last boot.
        self._boot_id = new_id("pass")

    async def search(
        self,
        query: str,
        *,
        soul: str | None,
        strand: str | None,
        limit: int,
        offset: int,
        is_plain: bool = False,
        timeout_seconds: float | None = None,
    ) -> tuple[list[Hit], int]:
        """An entry that a fork inherited matches once, in the strand that owns it.

        Without `strand`, raise `IndexingTimeoutError` if indexing exceeds `timeout_seconds`.
        """
        expressions = list_transcript_expressions(query, is_plain=is_plain)
        with self._estate.read() as txn:
            visible_positions = None if strand is None else _get_visible_positions(txn, strand)
        run_query = partial(
            self._database.run_transaction,
            query_hits,
            expressions,
            soul=soul,
            visible_positions=visible_positions,
            limit=limit,
            offset=offset,
        )
        if visible_positions:
            operation = partial(self._search_strands, list(visible_positions), run_query)
        else:
            deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
            operation = partial(self._search_all_strands, deadline, run_query)
        return await self._database.retry_if_corrupt(operation)

    def on_appended(self, signal: EntryAppended) -> None:
        self._mark_changed(signal.strand)

    def schedule_removal(self, strand_id: str, successor_fork: str | None) -> None:
        self._ended_ids.add(strand_id)
        self._mark_changed(strand_id)
        if successor_fork:
            self._mark_changed(successor_fork)

    async def wait_for_changes(self) -> None:
        """Return once `process_backlog` has work. With no entries and no file, it has none."""
        while True:
            await self._changed.wait()
            with self._estate.read() as txn:
                if TIMELINE.count(txn) or self._database.exists():
                    return
            self._backlog.changed_ids.clear()
            self._changed = trio.Event()

    async def process_backlog(self, before_slice: Callable[[], Awaitable[None]]) -> None:
        """Index all changes made before the call, then run a merge if one is due."""
        self._changed = trio.Event()
        position = self._backlog.enqueue_changes()

        async def run_slices() -> None:
            while True:
                await before_slice()
                async with self._backlog_lock, self._lock_file():
                    if not self._backlog.has_reached(position):
                        await self._index_backlog_slice()
                    elif not await self._database.run_transaction(batches.merge_segments):
                        return

        try:
            await self._database.retry_if_corrupt(run_slices)
        except BaseException:
            self._changed.set()
            raise

    async def drop_ended(self) -> None:
        """Delete the text of ended strands ahead of the backlog, which also contains them."""
        ended_ids, self._ended_ids = list(self._ended_ids), set()

        async def run_slices() -> None:
            while ended_ids and self._database.exists():
                async with self._backlog_lock, self._lock_file():
                    del ended_ids[: await self._index_slice(ended_ids[:BATCH_ROWS])]

        await self._database.retry_if_corrupt(run_slices)

    async def purge_ended(self) -> None:
        """Drop every ended strand, even one whose removal a crash hid, and run a due merge.

        A purge visits the whole index, so the calls that wait for one share the next.
        """

        async def run_slices() -> None:
            after = ""
            while self._database.exists():
                async with self._backlog_lock, self._lock_file():
                    indexed_ids = await self._list_indexed_ids(after)
                    with self._estate.read() as txn:
                        ended_ids = [each for each in indexed_ids if not STRANDS.has(txn, each)]
                    if ended_ids:
                        await self._index_slice(ended_ids)
                    elif indexed_ids:
                        after = indexed_ids[-1]
                    elif not await self._database.run_transaction(batches.merge_segments):
                        return

        self._purge_call_count += 1
        call_number = self._purge_call_count
        async with self._purge_lock:
            if call_number > self._purged_call_count:
                call_count = self._purge_call_count
                await self._database.retry_if_corrupt(run_slices)
                self._purged_call_count = call_count

    async def _list_indexed_ids(self, after: str) -> list[str]:
        return await self._database.run_transaction(
            batches.list_indexed_strand_ids, after, BATCH_ROWS
        )

    def _mark_changed(self, strand_id: str) -> None:
        self._backlog.changed_ids.add(strand_id)
        self._changed.set()

    @asynccontextmanager
    async def _lock_file(self) -> AsyncIterator[None]:
        """Restart the comparison if the file is new, or was last used before this boot."""
        async with self._database.lock_file():
            markers = await self._database.run_transaction(read_markers)
            if markers.get("boot") != self._boot_id:
                self._backlog.restart_comparison()
                self._changed.set()
                await self._database.run_transaction(write_markers, boot=self._boot_id)
            yield

    async def _search_strands(
        self, strand_ids: list[str], run_query: _Query
    ) -> tuple[list[Hit], int]:
        while True:
            async with self._lock_file():
                if await self._index_slice(strand_ids) == len(strand_ids):
                    return await run_query()

    async def _search_all_strands(
        self, deadline: float, run_query: _Query
    ) -> tuple[list[Hit], int]:
        position = self._backlog.enqueue_changes()
        while True:
            async with self._backlog_lock, self._lock_file():
                if not self._backlog.has_reached(position):
                    await self._index_backlog_slice()
                if self._backlog.has_reached(position):
                    return await run_query()
            if time.monotonic() >= deadline:
                raise IndexingTimeoutError(self._backlog.get_percent(self._count_strands()))

    def _count_strands(self) -> int:
        with self._estate.read() as txn:
            return STRANDS.count(txn)

    async def _index_backlog_slice(self) -> None:
        backlog, start_time = self._backlog, time.monotonic()
        if backlog.comparison_cursor is not None:
            await self._compare_slice(backlog.comparison_cursor)
        if backlog.comparison_cursor is None and (ids := backlog.list_queued_ids(BATCH_ROWS)):
            backlog.dequeue_ids(await self._index_slice(ids))
        backlog.record_slice(time.monotonic() - start_time, self._count_strands())

    async def _compare_slice(self, after: str) -> None:
        """Update the next strands of both the estate and the index, which may have ended ones."""
        indexed_ids = await self._list_indexed_ids(after)
        with self._estate.read() as txn:
            rows = islice(STRANDS.scan(txn, after=after or None), BATCH_ROWS)
            strand_ids = sorted({*indexed_ids, *(row_key for row_key, _ in rows)})[:BATCH_ROWS]
        count = await self._index_slice(strand_ids)
        if count == len(strand_ids) < BATCH_ROWS:
            self._backlog.advance_comparison(None, count)
        elif count:
            self._backlog.advance_comparison(strand_ids[count - 1], count)

    async def _index_slice(self, strand_ids: list[str]) -> int:
        """Return how many leading `strand_ids` are now up to date.

        Each batch is written on a thread while the loop reads the next.
        """
        deadline = time.monotonic() + _SLICE_SECONDS
        cursors = await self._database.run_transaction(batches.read_cursors, strand_ids)
        pending_ids, batch = strand_ids[::-1], Batch()
        await self._fill_batch(batch, pending_ids, cursors)
        while pending_ids and time.monotonic() < deadline:
            write_batch, batch = partial(batches.write_batch, batch=batch), Batch()
            fill_batch = partial(self._fill_batch, batch, pending_ids, cursors)
            await self._database.run_concurrently(fill_batch, write_batch)
        if batch.strands or batch.stale:
            await self._database.run_transaction(batches.write_batch, batch)
        return len(strand_ids) - len(pending_ids)

    async def _fill_batch(
        self, batch: Batch, pending_ids: list[str], cursors: dict[str, Cursor]
    ) -> None:
        """Remove a strand from `pending_ids` once its cursor reaches its last entry."""
        while pending_ids and not batch.is_full():
            deadline = time.monotonic() + STEP_SECONDS
            with self._estate.read() as txn:
                while pending_ids and batches.read_changes(
                    txn, pending_ids[-1], cursors, batch, deadline
                ):
                    pending_ids.pop()
                    if batch.is_full() or time.monotonic() > deadline:
                        break
            await trio.lowlevel.checkpoint()


def _get_visible_positions(txn: Txn, strand_id: str) -> dict[str, int]:
    """The last position visible to `strand_id`, for itself and for each ancestor."""
    strand = STRANDS.require(txn, strand_id)
    last = strand.next - 1
    visible_positions = {strand.id: last}
    while strand.parent is not None:
        last = min(last, strand.fork or 0)
        strand = require_related_strand(txn, strand.parent)
        visible_positions[strand.id] = last
    return visible_positions
