"""Deletes the records and files of ended strands, resuming after a crash."""

import logging
from itertools import islice
from typing import NoReturn

import trio

from santi.concurrency.notifier import KeyedNotifier, wait_until
from santi.files.objects import ObjectStore
from santi.files.workspaces import Workspaces
from santi_estate.ceremonies import strand_removal
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents, strands
from santi_estate.records.incidents import RUNTIME, Cause

_REMOVAL_INCOMPLETE = Cause("runtime.strand.end_unfinished")
_RETRY_SECONDS = 60
_STOP_POLL_SECONDS = 0.05
_MAX_CONCURRENT_REMOVALS = 16  # Their ceremonies share commits.
_log = logging.getLogger(__name__)


class StrandRemover:
    def __init__(self, estate: Estate, workspaces: Workspaces, objects: ObjectStore) -> None:
        self._estate = estate
        self._workspaces = workspaces
        self._objects = objects
        self._removed = KeyedNotifier()
        self._work_available = trio.Event()

    def on_strand_ended(self, _: strand_removal.StrandEnded) -> None:
        self._work_available.set()

    async def end_strand(self, strand_id: str, wait_seconds: float) -> bool:
        """End the tree durably. True if its data was also deleted within `wait_seconds`."""
        tree_ids = await self._estate.commit(strand_removal.stop_descendants, strand_id)
        with trio.move_on_after(wait_seconds):
            while self._has_running_work(tree_ids[1:]):  # noqa: ASYNC110
                await trio.sleep(_STOP_POLL_SECONDS)
        await self._estate.commit(strand_removal.begin_removal, strand_id)
        self._work_available.set()
        return await wait_until(
            self._removed, strand_id, lambda: not self._is_ending(strand_id), bool, wait_seconds
        )

    async def run(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        task_status.started()
        while True:
            self._work_available = trio.Event()
            all_removed = await self._remove_all()
            with trio.move_on_after(float("inf") if all_removed else _RETRY_SECONDS):
                await self._work_available.wait()

    async def _remove_all(self) -> bool:
        after, all_removed = None, True

        async def remove_or_report(strand: strands.Strand) -> None:
            nonlocal all_removed
            try:
                await self._remove_strand(strand)
            except Exception as error:
                _log.warning("removal of %s is incomplete: %s", strand.id, error)
                all_removed = False
                message = f"{strand.id} has ended, but removal of its data is incomplete: {error}"
                remedy = f"Clear the cause{incidents.REMEDY_SEPARATOR}santi strand end {strand.id}"
                await self._estate.commit_with_retry(
                    incidents.report_incident, _REMOVAL_INCOMPLETE, RUNTIME, message, remedy
                )

        while ending_strands := self._list_ending_strands(after):
            after = ending_strands[-1].id
            async with trio.open_nursery() as nursery:
                for strand in ending_strands:
                    nursery.start_soon(remove_or_report, strand)
        if all_removed and after:
            await self._estate.commit_with_retry(
                incidents.resolve_incident, _REMOVAL_INCOMPLETE, RUNTIME, "strand.end"
            )
        return all_removed

    async def _remove_strand(self, strand: strands.Strand) -> None:
        while await self._estate.commit_with_retry(strand_removal.remove_batch, strand.id):
            pass
        # Delete the files before the last record, so that a crash leaves no orphaned files.
        await trio.to_thread.run_sync(self._workspaces.remove_strand, strand.id)
        await trio.to_thread.run_sync(self._objects.remove_strand, strand.soul, strand.id)
        while not await self._estate.commit_with_retry(strand_removal.finish_removal, strand.id):
            pass
        self._removed.notify(strand.id)

    def _has_running_work(self, strand_ids: list[str]) -> bool:
        with self._estate.read() as txn:
            return bool(strand_ids) and strand_removal.has_running_work(txn, strand_ids)

    def _is_ending(self, strand_id: str) -> bool:
        with self._estate.read() as txn:
            return strands.ENDING.has(txn, strand_id)

    def _list_ending_strands(self, after: str | None) -> list[strands.Strand]:
        with self._estate.read() as txn:
            rows = strands.ENDING.scan(txn, after=after)
            return [strand for _, strand in islice(rows, _MAX_CONCURRENT_REMOVALS)]
