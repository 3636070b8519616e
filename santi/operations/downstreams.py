"""Downstreams: registering a zone, ingesting messages, and listing completed turns."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct

from santi.concurrency.notifier import wait_until
from santi.operations import attachments, content
from santi.operations.fields import Digest, Limit, Prefix, WaitSeconds
from santi.operations.paging import Page, Paging, read_page
from santi.operations.receipts import WaitQuery, wait_for_receipt
from santi.runtime import Runtime
from santi.security.principal import Principal, ZonePrincipal
from santi.tools.response_schemas import validate_schema
from santi_estate import views
from santi_estate.errors import CorruptEstateError, InvalidError, SantiError, UnauthorizedError
from santi_estate.records import receipts, turn_events, zones
from santi_estate.records.zones import ZONES, Ingest, Zone
from santi_estate.storage.table import Txn
from santi_estate.values import FilePart, Name, SendPart, TextPart

_MIN_THROTTLED_ITEMS = 10  # Fewer cost less than their request does.


class Registration(Struct):
    id: Name
    prefix: Prefix
    digest: Annotated[Digest, Meta(description="SHA-256 of the token. It is never returned.")]
    souls: Annotated[list[str], Meta(max_length=1000, description="Empty for any soul.")] = []


class Rotation(Struct):
    digest: Digest


class Ingested(views.Acceptance, kw_only=True):
    reply: str | None
    output: views.Output = None


class TurnEventQuery(Struct):
    since: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    limit: Limit = 256
    wait_seconds: WaitSeconds = 0
    include_failed: Annotated[bool, Meta(description="Also list failed and stopped turns.")] = False


async def register_downstream(runtime: Runtime, principal: Principal, params: Registration) -> Zone:
    """Register a zone. Idempotent."""
    return await runtime.estate.commit(
        zones.register_zone, params.id, params.prefix, params.digest.lower(), params.souls
    )


async def list_downstreams(
    runtime: Runtime, principal: Principal, query: Paging
) -> Page[list[Zone]]:
    with runtime.estate.read() as txn:
        return read_page(query, lambda after: ZONES.scan(txn, after=after))


async def rotate_downstream(
    runtime: Runtime, principal: Principal, zone_id: str, params: Rotation
) -> Zone:
    return await runtime.estate.commit(zones.rotate_credential, zone_id, params.digest.lower())


async def remove_downstream(runtime: Runtime, principal: Principal, zone_id: str) -> None:
    await runtime.estate.commit(zones.remove_zone, zone_id)


async def ingest_message(
    runtime: Runtime, principal: ZonePrincipal, query: WaitQuery, params: Ingest
) -> Ingested:
    """The same `request` and payload give the same receipt. A changed payload is a conflict.

    Responds once the message is on disk, or with `wait_seconds`, once its receipt settles.
    """
    (receipt,) = await ingest_messages(runtime, principal, [params])
    if isinstance(receipt, SantiError):
        raise receipt
    if query.wait_seconds:
        receipt = await wait_for_receipt(runtime, receipt.id, query.wait_seconds)
    with runtime.estate.read() as txn:
        reply = views.get_reply_text(txn, receipt)
    output = views.get_output(receipt)
    return Ingested(
        receipt.id, receipt.id, receipt.strand, receipt.state, reply=reply, output=output
    )


async def ingest_messages(
    runtime: Runtime, principal: ZonePrincipal, items: list[Ingest]
) -> list[receipts.Receipt | SantiError]:
    """Store `items` in one commit, and return a receipt or an error for each."""
    if not any(map(_needs_preparation, items)):
        return await _store_items(runtime, principal, items)
    entries: list[Ingest | zones.PreparedIngest | SantiError] = []
    for item in items:
        try:
            entries.append(
                await _prepare_item(runtime, principal, item) if _needs_preparation(item) else item
            )
        except CorruptEstateError:
            raise
        except SantiError as error:
            entries.append(error)
    valid_entries = [each for each in entries if not isinstance(each, SantiError)]
    stored = iter(await _store_items(runtime, principal, valid_entries))
    return [each if isinstance(each, SantiError) else next(stored) for each in entries]


async def _store_items(
    runtime: Runtime, principal: ZonePrincipal, items: Sequence[Ingest | zones.PreparedIngest]
) -> list[receipts.Receipt | SantiError]:
    def store_items(txn: Txn) -> list[receipts.Receipt | SantiError]:
        return zones.ingest_items(txn, _require_current_zone(txn, principal), items)

    if len(items) < _MIN_THROTTLED_ITEMS:
        return await runtime.estate.commit(store_items)
    return await runtime.batch_throttle.commit_batch(principal.zone.prefix, store_items)


def _require_current_zone(txn: Txn, principal: ZonePrincipal) -> Zone:
    """Read the zone again, since it may have changed after the request was authenticated."""
    zone = zones.find_zone_by_token(txn, principal.token)
    if zone is None or zone.prefix != principal.zone.prefix:
        raise UnauthorizedError("The downstream's token was revoked. Send its current token.")
    return zone


def _needs_preparation(item: Ingest) -> bool:
    return bool(item.content) or isinstance(item.response_schema, dict)


async def _prepare_item(
    runtime: Runtime, principal: ZonePrincipal, item: Ingest
) -> zones.PreparedIngest:
    """Validate the parts and the schema of `item`, and store its files durably."""

    def ensure_strand(txn: Txn) -> str:
        return zones.ensure_strand(txn, _require_current_zone(txn, principal), item)

    zone = principal.zone
    zones.check_label(zone, item)
    parts: list[SendPart] = await content.validate_parts(item.content) if item.content else []
    if item.text.strip():
        parts.insert(0, TextPart(item.text))
    elif not parts:
        raise InvalidError("`text` is blank. Send some text.", field="text")
    schema = await validate_schema(None if item.response_schema is UNSET else item.response_schema)
    request = receipts.build_request(zone.prefix, item.request, item)
    with runtime.estate.read() as txn:
        if receipts.find_replayed_receipt(txn, request):  # Its strand may have been removed.
            return zones.PreparedIngest(item, request, (), schema)
    has_files = any(isinstance(part, FilePart) for part in parts)
    strand_id = await runtime.estate.commit(ensure_strand) if has_files else ""
    # Files that have a request key are never removed on exit, so the commit may follow the block.
    async with attachments.store_files(runtime, strand_id, parts, request) as message_parts:
        return zones.PreparedIngest(item, request, message_parts, schema)


async def list_turn_events(
    runtime: Runtime, principal: ZonePrincipal, query: TurnEventQuery
) -> Page[turn_events.TurnEvents]:
    """The zone's completed turns after `since`. Keep the cursor even when there are none."""
    prefix = principal.zone.prefix

    def read_events() -> Page[turn_events.TurnEvents]:
        with runtime.estate.read() as txn:
            _require_current_zone(txn, principal)
            events, has_more = turn_events.read_event_page(
                txn, prefix, query.since, query.limit, include_failed=query.include_failed
            )
        if has_more and len(events.events) < query.limit:
            runtime.events.wake_zone(prefix)  # For a client that treats a short page as the last.
        return Page(events, {"since": str(events.cursor)} if has_more else None)

    return await wait_until(
        runtime.notifier, prefix, read_events, lambda page: page.content.events, query.wait_seconds
    )


async def subscribe_to_zone(runtime: Runtime, principal: ZonePrincipal) -> AsyncIterator[bytes]:
    """A wake-up at the start and after each completed turn. Several may merge into one."""
    return runtime.events.subscribe_to_zone(principal.zone.prefix)
