"""Deletes expired spilled tool output and resolved incidents. No other data expires."""

import logging
import re
import time
from contextlib import suppress
from itertools import islice

import trio

from santi.config.holder import SettingsHolder
from santi.config.settings import Retention
from santi.files.objects import ObjectStore
from santi_estate.errors import NotFoundError, SantiError
from santi_estate.ids import Timestamp, format_timestamp
from santi_estate.integrity.committer import Estate
from santi_estate.records import incidents

# Matches only the keys that tools generate, so other objects under output/ are kept.
_SPILLED_KEY_PATTERN = re.compile(r"output/effect_[0-9a-f]{32}\.\w+\.(txt|bin)")
_BATCH_ROWS = 200
_INITIAL_DELAY_SECONDS = 60
_MAX_INTERVAL_SECONDS = 3600
_log = logging.getLogger(__name__)


async def run_retention(
    estate: Estate,
    objects: ObjectStore,
    settings: SettingsHolder,
    task_status: trio.TaskStatus[None],
) -> None:
    task_status.started()
    delay_seconds = min(_get_interval_seconds(settings.current.retention), _INITIAL_DELAY_SECONDS)
    await settings.wait_for_swap(settings.current, delay_seconds)
    while True:
        snapshot = settings.current
        retention = snapshot.retention
        try:
            if retention.output_seconds:
                await trio.to_thread.run_sync(
                    _expire_output, objects, _compute_cutoff(retention.output_seconds)
                )
            if retention.resolved_incident_seconds:
                await _expire_incidents(
                    estate, _compute_cutoff(retention.resolved_incident_seconds)
                )
        except (SantiError, OSError) as error:
            _log.warning("retention failed, and will be retried at the next interval: %s", error)
        await settings.wait_for_swap(snapshot, _get_interval_seconds(retention))


def _get_interval_seconds(retention: Retention) -> float:
    periods = (retention.output_seconds, retention.resolved_incident_seconds, _MAX_INTERVAL_SECONDS)
    return max(min(filter(None, periods)), 1)


def _expire_output(objects: ObjectStore, cutoff: Timestamp) -> None:
    for soul, strand in objects.list_buckets():
        trio.from_thread.check_cancelled()
        after = None
        while page := objects.list(soul, strand, prefix="output/", after=after, limit=10_000):
            after = page[-1].key
            for stored_object in page:
                if stored_object.updated < cutoff and _SPILLED_KEY_PATTERN.fullmatch(
                    stored_object.key
                ):
                    trio.from_thread.check_cancelled()
                    with suppress(NotFoundError):
                        objects.delete(soul, strand, stored_object.key)


async def _expire_incidents(estate: Estate, cutoff: Timestamp) -> None:
    after = None
    while True:
        with estate.read() as txn:
            rows = list(islice(incidents.INCIDENTS.scan(txn, after=after), _BATCH_ROWS))
        if not rows:
            return
        after = rows[-1][0]
        if expired := [
            incident
            for _, incident in rows
            if incident.resolution and incident.resolution.at < cutoff
        ]:
            await estate.commit(incidents.delete_incidents, expired)
        await trio.lowlevel.checkpoint()


def _compute_cutoff(seconds: float) -> Timestamp:
    return format_timestamp(max(time.time() - seconds, 0))
