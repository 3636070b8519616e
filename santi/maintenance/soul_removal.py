"""Deletes the strands, files and records of deleted souls, resuming after a crash."""

import logging
from collections.abc import Callable
from typing import NoReturn

import trio

from santi.concurrency.notifier import KeyedNotifier, wait_until
from santi.concurrency.scanning import RowScanner, collect_matches
from santi.files.objects import ObjectStore
from santi.files.trees import remove_tree
from santi.files.workspaces import Workspaces
from santi.sandbox.policy_builder import PolicyBuilder
from santi.search.transcripts import TranscriptIndex
from santi_estate.ceremonies import soul_removal
from santi_estate.errors import Scope
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents, jobs, receipts, souls, strands
from santi_estate.storage.table import Txn, join_key

_REMOVAL_INCOMPLETE = incidents.Cause("runtime.soul.delete_unfinished")
_RETRY_SECONDS = 60
_POLL_SECONDS = 0.1
_ROWS_PER_COMMIT = 50
_log = logging.getLogger(__name__)


class SoulRemover:
    def __init__(
        self,
        estate: Estate,
        workspaces: Workspaces,
        objects: ObjectStore,
        policies: PolicyBuilder,
        index: TranscriptIndex,
    ) -> None:
        self._policies = policies
        self._estate = estate
        self._workspaces = workspaces
        self._objects = objects
        self._index = index
        self._removed = KeyedNotifier()
        self._work_available = trio.Event()
        self._active_ids: set[str] = set()
        # Held from the check that a soul is live until the end of a write to its memory.
        self.memory_write_lock = trio.Lock()

    async def delete_soul(self, soul_id: str, wait_seconds: float) -> bool:
        """Begin the removal durably. True if it also finished within `wait_seconds`."""

        def is_removed() -> bool:
            with self._estate.read() as txn:
                return not souls.SOULS.has(txn, soul_id)

        with trio.CancelScope(shield=True):  # A disconnect must not leave the worker unaware.
            await self._estate.commit(soul_removal.begin_removal, soul_id)
        self._work_available.set()
        return await wait_until(self._removed, soul_id, is_removed, bool, wait_seconds)

    async def run(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        """Each soul has its own task, so that one that cannot be removed delays no other."""
        async with trio.open_nursery() as nursery:
            task_status.started()
            while True:
                self._work_available = trio.Event()
                with self._estate.read() as txn:
                    soul_ids = {soul_id for soul_id, _ in souls.DELETING.scan(txn)}
                for soul_id in soul_ids - self._active_ids:
                    self._active_ids.add(soul_id)
                    nursery.start_soon(self._remove_with_retry, soul_id)
                await self._work_available.wait()

    async def _remove_with_retry(self, soul_id: str) -> None:
        while True:
            try:
                await self._remove_soul(soul_id)
                break
            except Exception as error:
                _log.warning("removal of %s is incomplete: %s", soul_id, error)
                await self._estate.commit_with_retry(
                    incidents.report_incident,
                    _REMOVAL_INCOMPLETE,
                    Scope("soul", soul_id),
                    f"{soul_id} is deleted, but removal of its data is incomplete: {error}",
                    f"Clear the cause{incidents.REMEDY_SEPARATOR}santi soul delete {soul_id}",
                )
            with trio.move_on_after(_RETRY_SECONDS):
                await self._work_available.wait()
        self._active_ids.remove(soul_id)
        self._removed.notify(soul_id)

    async def _remove_soul(self, soul_id: str) -> None:
        while True:
            if not (await self._end_strands(soul_id) or await self._has_pending_removals(soul_id)):
                break
            await trio.sleep(_POLL_SECONDS)
        async with self.memory_write_lock:
            pass  # Earlier writes have ended, and later ones find the soul deleted.
        # Delete the files before the soul's record, so that a crash leaves no orphaned files.
        await trio.to_thread.run_sync(self._workspaces.remove_soul, soul_id)
        await trio.to_thread.run_sync(remove_tree, self._objects.get_soul_directory(soul_id))
        await trio.to_thread.run_sync(remove_tree, self._policies.get_cache_directory(soul_id))
        await self._index.purge_ended()
        for sweep in soul_removal.list_sweeps(soul_id, has_stubs=await self._has_stubs(soul_id)):
            await self._run_sweep(sweep)
        await self._estate.commit_with_retry(soul_removal.finish_removal, soul_id)

    async def _end_strands(self, soul_id: str) -> bool:
        """Make one pass over the soul's strands. Return False if it has none."""
        return await self._commit_in_batches(
            lambda txn, after: strands.iter_recent_strands(txn, soul_id, after),
            lambda _txn, _strand: True,
            lambda txn, rows: soul_removal.end_strands(txn, [strand.id for strand in rows]),
        )

    async def _has_pending_removals(self, soul_id: str) -> bool:
        """Whether `StrandRemover` or the job service has yet to delete data of the soul."""

        def is_related(_: Txn, strand: strands.Strand) -> bool:
            return strand.soul == soul_id or strand.owner is not None  # A child's soul may differ.

        if await collect_matches(
            self._estate, lambda txn, after: strands.ENDING.scan(txn, after=after), is_related, 1
        ):
            return True
        with self._estate.read() as txn:
            return jobs.has_purged_stamps(txn)

    async def _has_stubs(self, soul_id: str) -> bool:
        with self._estate.read() as txn:
            if next(strands.ENDED_LABELS.scan(txn, soul_id), None) is None:
                return False
        matches = await collect_matches(
            self._estate,
            lambda txn, after: receipts.STUBS.scan(txn, after=after),
            lambda txn, stub: soul_removal.is_soul_stub(txn, stub, soul_id),
            1,
        )
        return bool(matches)

    async def _run_sweep(self, sweep: soul_removal.Sweep) -> None:
        await self._commit_in_batches(
            lambda txn, after: (
                (suffix, (join_key(*sweep.prefix, suffix), value))
                for suffix, value in sweep.table.scan(txn, *sweep.prefix, after=after)
            ),
            lambda txn, row: sweep.is_match(txn, *row),
            lambda txn, rows: soul_removal.apply_sweep(txn, sweep, [key for key, _ in rows]),
        )

    async def _commit_in_batches[T](
        self,
        scan_rows: RowScanner[T],
        is_match: Callable[[Txn, T], bool],
        ceremony: Callable[[Txn, list[T]], None],
    ) -> bool:
        """Commit `ceremony` for each batch of matching rows. Return False if none matched."""
        after = None
        while rows := await collect_matches(
            self._estate, scan_rows, is_match, _ROWS_PER_COMMIT, after
        ):
            await self._estate.commit_with_retry(ceremony, [row for _, row in rows])
            after = rows[-1][0]
        return after is not None
