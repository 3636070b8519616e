"""The server's health, status, metrics and overview stream."""

from collections.abc import AsyncIterator

import trio
from msgspec import Struct

from santi.config.profiles import list_usable_models
from santi.maintenance.reload import ReloadResult
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi.streams.events import OVERVIEW
from santi_estate.records.incidents import ACTIVE, RUNTIME, list_active_incidents


class Health(Struct):
    ok: bool
    service: str
    degraded: bool
    incidents: int


class Status(Struct):
    provider: str
    models: dict[str, str]
    turns: int
    subscribers: int
    tasks: int


async def get_health(runtime: Runtime, principal: Principal) -> Health:
    """Degraded while writes are rejected or work is blocked. `incidents` counts active ones."""
    with runtime.estate.read() as txn:
        degraded = any(incident.degrades_health for incident in list_active_incidents(txn, RUNTIME))
        count = ACTIVE.count(txn)
    degraded = (
        degraded
        or not runtime.scheduler.is_accepting
        or runtime.estate.is_rejecting_writes()
        or await runtime.objects.is_rejecting_writes()
    )
    return Health(not degraded, "santi-api", degraded, count)


async def get_status(runtime: Runtime, principal: Principal) -> Status:
    """Return the provider profiles, and the current counts of turns, subscribers and tasks."""
    tasks = trio.lowlevel.current_statistics().tasks_living
    return Status(
        runtime.settings.provider,
        list_usable_models(runtime.settings),
        len(runtime.scheduler.running_turns),
        runtime.hub.subscriber_count,
        tasks,
    )


async def reload_settings(runtime: Runtime, principal: Principal) -> ReloadResult:
    """Apply the config file and `.env`. If either is invalid, this is a 400 and nothing changes."""
    return await runtime.reloader.reload_settings()


async def rotate_operator_key(
    runtime: Runtime, principal: Principal, requester: trio.socket.SocketType
) -> None:
    await runtime.operator_key.rotate_key(requester)


async def export_metrics(runtime: Runtime, principal: Principal) -> bytes:
    """Return the metrics in the Prometheus text format."""
    return await runtime.metrics.render_exposition()


async def subscribe_to_overview(
    runtime: Runtime, principal: Principal, last_event_id: str
) -> AsyncIterator[bytes]:
    """Stream new strands and all turn, effect, job and incident events, without text deltas."""
    return runtime.events.subscribe(OVERVIEW, last_event_id)
