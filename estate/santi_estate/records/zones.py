"""A zone is the label prefix that one downstream owns. Ingested messages must be within it."""

import hashlib
from collections.abc import Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from santi_estate.errors import (
    ConflictError,
    CorruptEstateError,
    ForbiddenError,
    InvalidError,
    SantiError,
)
from santi_estate.ids import Timestamp
from santi_estate.records import inbox, receipts, references, strands
from santi_estate.records.souls import require_live_soul
from santi_estate.storage.table import Table, Txn
from santi_estate.values import Part, ResponseSchema, SendPart, TextPart


class Zone(Struct, kw_only=True, gc=False):
    id: str
    prefix: str
    souls: tuple[str, ...] = ()  # Empty for any soul.
    created: Timestamp
    updated: Timestamp


class Ingest(Struct, forbid_unknown_fields=True, gc=False):
    """The order of these fields is part of the idempotency digest, which omits unset ones."""

    soul: str
    label: str
    text: str
    request: Annotated[str, Meta(min_length=1)]
    source: Annotated[str, Meta(max_length=512)] | None = None
    content: (
        Annotated[list[SendPart], Meta(max_length=100, description="Parts that follow `text`.")]
        | UnsetType
    ) = UNSET
    response_schema: ResponseSchema | UnsetType | None = UNSET


class PreparedIngest(Struct):
    """An item whose `content` and `response_schema` are validated, and whose files are stored."""

    item: Ingest
    request: receipts.Request
    parts: Sequence[Part]
    response_schema: str | None


class ZoneRevoked(Struct):
    """The zone's credential was revoked."""

    prefix: str


ZONES: Table[Zone] = Table("zones", Zone, "downstream")
DIGESTS: Table[str] = Table("zone_digests", str)
BY_DIGEST: Table[str] = Table("zones_by_digest", str)
BY_PREFIX: Table[str] = Table("zones_by_prefix", str)


def register_zone(
    txn: Txn, zone_id: str, prefix: str, digest: str, souls: Sequence[str] = ()
) -> Zone:
    allowed = tuple(sorted(set(souls)))
    if zone := ZONES.get(txn, zone_id):
        if (zone.prefix, DIGESTS.get(txn, zone_id), zone.souls) == (prefix, digest, allowed):
            return zone
        raise ConflictError(
            f"Downstream {zone_id} is registered with other values. Rotate or remove it.",
            field="id",
        )
    next_prefix = next(BY_PREFIX.scan(txn, after=prefix), ("", ""))[0]
    if other := find_zone_prefix(txn, prefix) or (next_prefix.startswith(prefix) and next_prefix):
        raise ConflictError(
            f"The prefix overlaps the zone {other!r}. Choose another.", field="prefix"
        )
    for soul in allowed:
        require_live_soul(txn, soul)
    zone = Zone(id=zone_id, prefix=prefix, souls=allowed, created=txn.now, updated=txn.now)
    BY_PREFIX.put(txn, prefix, zone_id)
    _store_credential(txn, zone, digest)
    return zone


def rotate_credential(txn: Txn, zone_id: str, digest: str) -> Zone:
    zone = ZONES.require(txn, zone_id)
    if DIGESTS.get(txn, zone_id) != digest:
        _revoke_credential(txn, zone)
        zone.updated = txn.now
        _store_credential(txn, zone, digest)
    return zone


def remove_zone(txn: Txn, zone_id: str) -> None:
    """Delete the zone. Its strands, events and idempotency records remain for the next owner."""
    zone = ZONES.require(txn, zone_id)
    _revoke_credential(txn, zone)
    BY_PREFIX.delete(txn, zone.prefix)
    ZONES.delete(txn, zone_id)


def find_zone_by_token(txn: Txn, token: str) -> Zone | None:
    zone_id = BY_DIGEST.get(txn, hashlib.sha256(token.encode()).hexdigest())
    return None if zone_id is None else ZONES.require(txn, zone_id)


def find_zone_prefix(txn: Txn, label: str) -> str | None:
    """Return the zone prefix of `label`. Prefixes never overlap, so it is the preceding key."""
    prefix, _ = next(BY_PREFIX.scan(txn, after=label + "\0", reverse=True), ("", ""))
    return prefix if prefix and label.startswith(prefix) else None


def ingest_items(
    txn: Txn, zone: Zone, items: Sequence[Ingest | PreparedIngest]
) -> list[receipts.Receipt | SantiError]:
    """Store each item with its idempotency record and receipt. A rejected item stores nothing."""
    strand_cache: dict[tuple[str, str], strands.Strand] = {}
    results: list[receipts.Receipt | SantiError] = []
    for item in txn.iterate_cooperatively(items):
        try:
            results.append(_ingest_item(txn, zone, item, strand_cache))
        except CorruptEstateError:
            raise
        except SantiError as error:
            results.append(error)
    for strand in txn.iterate_cooperatively(strand_cache.values()):
        inbox.save_and_wake(txn, strand)
    return results


def includes_strand(zone: Zone, strand: strands.Strand) -> bool:
    is_soul_allowed = not zone.souls or strand.soul in zone.souls
    return is_soul_allowed and (strand.label or "").startswith(zone.prefix)


def ensure_strand(txn: Txn, zone: Zone, item: Ingest) -> str:
    """Return the id of the strand of `item`, creating it so that files can be stored for it."""
    strand = _get_or_create_strand(txn, zone, item)
    strands.save_strand(txn, strand)
    return strand.id


def check_label(zone: Zone, item: Ingest) -> None:
    if not item.label.startswith(zone.prefix):
        raise ForbiddenError(f"`label` must begin with {zone.prefix!r}, your zone.", field="label")


def _get_or_create_strand(txn: Txn, zone: Zone, item: Ingest) -> strands.Strand:
    """Call it after the check for a replay, which must not depend on what `soul` names now."""
    soul_id = references.resolve_soul(txn, item.soul, zone.souls or None)
    if zone.souls and soul_id not in zone.souls:
        raise ForbiddenError(f"`soul` must be one of: {', '.join(zone.souls)}.", field="soul")
    return strands.get_or_create_labelled(txn, soul_id, item.label, zone.prefix)


def _ingest_item(
    txn: Txn,
    zone: Zone,
    entry: Ingest | PreparedIngest,
    strand_cache: dict[tuple[str, str], strands.Strand],
) -> receipts.Receipt:
    if isinstance(entry, PreparedIngest):
        item, request, parts, schema = entry.item, entry.request, entry.parts, entry.response_schema
    else:
        item, parts, schema = entry, (TextPart(entry.text),), None
        check_label(zone, item)
        if not item.text or item.text.isspace():
            raise InvalidError("`text` is blank. Send some text.", field="text")
        request = receipts.build_request(zone.prefix, item.request, item)
    if existing := receipts.find_replayed_receipt(txn, request):
        return existing
    if (strand := strand_cache.get((item.soul, item.label))) is None:
        strand = _get_or_create_strand(txn, zone, item)
        # Keyed by id: a name and an id in one batch must share one copy of the strand.
        strand = strand_cache.setdefault((strand.soul, item.label), strand)
    source = f"{item.label} ({item.source})" if item.source else item.label
    return inbox.enqueue_message(
        txn,
        strand,
        parts,
        source=source,
        request=request,
        zone=zone.prefix,
        response_schema=schema,
        is_batched=True,
    )


def _store_credential(txn: Txn, zone: Zone, digest: str) -> None:
    if BY_DIGEST.get(txn, digest):
        raise ConflictError(
            "Another downstream has this credential. Make a new one.", field="digest"
        )
    BY_DIGEST.put(txn, digest, zone.id)
    DIGESTS.put(txn, zone.id, digest)
    ZONES.put(txn, zone.id, zone)


def _revoke_credential(txn: Txn, zone: Zone) -> None:
    BY_DIGEST.delete(txn, DIGESTS.require(txn, zone.id))
    DIGESTS.delete(txn, zone.id)
    txn.emit(ZoneRevoked(zone.prefix))
