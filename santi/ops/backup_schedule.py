"""The server's task that starts the backups of `[backup]` and reports their failures."""

import logging
import time
from functools import partial
from typing import NoReturn

import msgspec
import trio

from santi.config.holder import SettingsHolder
from santi.config.settings import Backup, Paths
from santi.processes.python_module import run_python_module
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents
lazy from santi.ops import backup_set

BACKUP_FAILED = incidents.Cause("runtime.backup.failed", "unavailable")
_REMEDY = "Correct the cause, and run santi-api reload to retry at once"
_RETRY_SECONDS = 900
_MIN_TIMEOUT_SECONDS = 6 * 3600
_RECHECK_SECONDS = 60  # Trio's clock does not follow a suspend or a step of the wall clock.
_log = logging.getLogger(__name__)


class BackupScheduler:
    def __init__(self, estate: Estate, holder: SettingsHolder) -> None:
        self._estate, self._holder = estate, holder

    async def run(self) -> NoReturn:
        while True:
            settings = self._holder.current
            if backup := settings.backup:
                await self._run_until_reload(settings.paths, backup)
            else:
                await self._resolve_incident("disabled")
                await self._holder.wait_for_swap(settings)

    async def _run_until_reload(self, paths: Paths, backup: Backup) -> None:
        """A reload does not interrupt a backup in progress."""
        settings = self._holder.current
        estate_id = self._estate.store.read_genesis().id
        backups = backup_set.BackupSet(paths, backup, estate_id)
        read_due_time = partial(
            trio.to_thread.run_sync, backups.get_due_time, abandon_on_cancel=True
        )
        pause_seconds = min(backup.interval_seconds / 2, _RETRY_SECONDS)
        due_time = 0 if self._has_incident() else await read_due_time()
        while self._holder.current is settings:
            now = time.time()
            due_time = min(due_time, now + backup.interval_seconds)
            if now < due_time:
                await self._holder.wait_for_swap(settings, min(due_time - now, _RECHECK_SECONDS))
            else:
                await self._take_backup(backups)
                # The pause follows a failure, and also a backup that outlasted the interval.
                due_time = max(await read_due_time(), time.time() + pause_seconds)

    async def _take_backup(self, backups: backup_set.BackupSet) -> None:
        """It runs in a child process, since copying and verifying would hold the GIL."""
        timeout_seconds = max(backups.settings.interval_seconds, _MIN_TIMEOUT_SECONDS)
        error = f"It did not finish in {timeout_seconds:g} s."
        with trio.move_on_after(timeout_seconds):
            try:
                request = msgspec.json.encode(backups, enc_hook=str)
                output = await run_python_module("santi.ops.backup_process", request)
                error = output.decode(errors="replace").strip()
            except OSError as failure:
                error = str(failure)
        directory = backups.settings.directory
        if error:
            message = f"The scheduled backup in {directory} failed. {error}"
            await self._estate.commit_with_retry(
                incidents.report_incident, BACKUP_FAILED, incidents.RUNTIME, message, _REMEDY
            )
        else:
            _log.info("Took a backup in %s.", directory)
            await self._resolve_incident("backup")

    def _has_incident(self) -> bool:
        with self._estate.read() as txn:
            return bool(incidents.find_active_incident(txn, BACKUP_FAILED, incidents.RUNTIME))

    async def _resolve_incident(self, resolved_by: str) -> None:
        if self._has_incident():
            await self._estate.commit_with_retry(
                incidents.resolve_incident, BACKUP_FAILED, incidents.RUNTIME, resolved_by
            )
