"""Soul removal. One ceremony marks the soul, and short ones then delete what it owns.

Each step depends only on stored state and preserves referential integrity, so removal resumes
after a crash. The soul's own record is deleted last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import structs

from santi_estate.ceremonies import ownership, strand_removal
from santi_estate.errors import ConflictError
from santi_estate.mail import members, messages, projects, watchers
from santi_estate.records import (
    directories,
    inbox,
    incidents,
    receipts,
    souls,
    strands,
    usage,
    zones,
)
from santi_estate.records.environment import DECLARATIONS
from santi_estate.records.souls import SOULS
from santi_estate.records.strands import ENDED_LABELS, STRANDS
from santi_estate.records.webhooks import WEBHOOKS
from santi_estate.storage.table import Table, Txn, join_key

_RESOLVED_BY = "soul.delete"


class Sweep(NamedTuple):
    """A pass over `table`, for rows that outlive a soul's strands."""

    table: Table[Any]
    is_match: Callable[[Txn, str, Any], bool]  # Takes the key and the value.
    clear_row: Callable[[Txn, str, Any], object] | None = None  # If None, the row is deleted.
    prefix: tuple[str, ...] = ()  # The first parts of the keys to visit.


def require_removable(txn: Txn, soul_id: str) -> souls.Soul:
    if soul_id == souls.DEFAULT:
        raise ConflictError(
            f"{soul_id} cannot be deleted, since it serves requests that name no soul. "
            "Remove its strands with `santi strand end`.",
            field="soul",
        )
    return SOULS.require(txn, soul_id)


def begin_removal(txn: Txn, soul_id: str) -> None:
    """From this commit on, the soul gets no new strand and its name is free. Idempotent."""
    if not require_removable(txn, soul_id).deleting:
        souls.configure_soul(txn, soul_id, {"name": None, "deleting": True})
        souls.DELETING.put(txn, soul_id, None)
        _remove_integrations(txn, soul_id)
        _unregister_mail_addresses(txn, soul_id)


def end_strands(txn: Txn, strand_ids: list[str]) -> None:
    """Stop the trees of `strand_ids`, and begin the removal of those with no running work."""
    for root_id in txn.iterate_cooperatively(_list_roots(txn, strand_ids)):
        if not STRANDS.has(txn, root_id):  # It was a descendant of an earlier root.
            continue
        tree_ids = [root_id, *strands.list_descendant_ids(txn, root_id)]
        ownership.stop_tree(txn, root_id, "operator", cancel_jobs=True)
        for strand_id in txn.iterate_cooperatively(tree_ids):
            inbox.set_paused(txn, strand_id, True)
            for _, item in txn.iterate_cooperatively(list(inbox.INBOX.scan(txn, strand_id))):
                inbox.withdraw_receipt(txn, item.receipt)
        if not strand_removal.has_running_work(txn, tree_ids):
            strand_removal.begin_removal(txn, root_id)


def is_soul_stub(txn: Txn, stub: receipts.Receipt, soul_id: str) -> bool:
    return ENDED_LABELS.has(txn, join_key(soul_id, stub.strand))


def list_sweeps(soul_id: str, *, has_stubs: bool) -> list[Sweep]:
    """Return the sweeps to run in order, once the soul's strands are removed.

    `has_stubs` is whether any row of `STUBS` satisfies `is_soul_stub`.
    """

    def is_own_request(txn: Txn, _key: str, request: tuple[bytes, str]) -> bool:
        stub = receipts.STUBS.get(txn, request[1])
        return stub is not None and is_soul_stub(txn, stub, soul_id)

    def is_own_incident(_txn: Txn, _key: str, incident: incidents.Incident) -> bool:
        return soul_id in (incident.scope.id, incident.latest.context.get("soul"))

    return [
        *([Sweep(receipts.REQUESTS, is_own_request, _delete_request)] if has_stubs else []),
        Sweep(ENDED_LABELS, lambda *_: True, _delete_label, prefix=(soul_id,)),
        Sweep(DECLARATIONS, lambda *_: True, prefix=(soul_id,)),
        Sweep(messages.MAIL_MESSAGES, _has_ended_sender, _clear_sender),
        Sweep(members.MEMBERS, _has_ended_peers, _clear_ended_peers),
        Sweep(incidents.INCIDENTS, is_own_incident, _delete_incident),
    ]


def apply_sweep(txn: Txn, sweep: Sweep, keys: list[str]) -> None:
    """`keys` matched in an earlier transaction, so each is tested again."""
    for key in txn.iterate_cooperatively(keys):
        if (value := sweep.table.get(txn, key)) is None or not sweep.is_match(txn, key, value):
            continue
        if sweep.clear_row:
            sweep.clear_row(txn, key, value)
        else:
            sweep.table.delete(txn, key)


def finish_removal(txn: Txn, soul_id: str) -> None:
    if soul := SOULS.get(txn, soul_id):
        directories.update_index(txn, directories.SOULS_BY_DIRECTORY, soul_id, soul.directory, None)
    _delete_usage(txn, soul_id)
    souls.DELETING.delete(txn, soul_id)
    SOULS.delete(txn, soul_id)


def _list_roots(txn: Txn, strand_ids: list[str]) -> list[str]:
    """Replace each strand with its highest ancestor of the same soul, which must stop first."""
    root_ids = []
    for strand in filter(None, (STRANDS.get(txn, strand_id) for strand_id in strand_ids)):
        lineage = [strand, *strands.list_ancestors(txn, strand)]
        root_ids.append([each.id for each in lineage if each.soul == strand.soul][-1])
    return list(dict.fromkeys(root_ids))


def _remove_integrations(txn: Txn, soul_id: str) -> None:
    for name, webhook in list(WEBHOOKS.scan(txn)):
        if webhook.soul == soul_id:
            WEBHOOKS.delete(txn, name)
    for zone_id, zone in list(zones.ZONES.scan(txn)):
        if zone.souls == (soul_id,):  # With empty `souls`, it could use every soul.
            zones.remove_zone(txn, zone_id)
        elif soul_id in zone.souls:
            remaining = tuple(each for each in zone.souls if each != soul_id)
            zones.ZONES.put(txn, zone_id, structs.replace(zone, souls=remaining, updated=txn.now))


def _unregister_mail_addresses(txn: Txn, soul_id: str) -> None:
    """Unregister the addresses that only this soul and its strands declare."""
    own_addresses, other_addresses = set[str](), set[str]()
    for _, declaration in txn.iterate_cooperatively(DECLARATIONS.scan(txn)):
        if declaration.name == members.ADDRESS:
            strand = STRANDS.get(txn, declaration.owner)
            is_own = (strand.soul if strand else declaration.owner) == soul_id
            (own_addresses if is_own else other_addresses).add(declaration.value)
    for address in sorted(own_addresses - other_addresses):
        project_id = projects.parse_project_id(address)
        if project_id and projects.is_address_active(txn, address):
            projects.unregister_address(txn, project_id, address, address)
            watchers.evict_watcher(txn, address, "the address's soul was deleted", None)


def _delete_usage(txn: Txn, soul_id: str) -> None:
    """Seek once for each day, however many souls have rows for it."""
    for day in txn.iterate_cooperatively(list(usage.BY_MODEL.scan_key_prefixes(txn))):
        for digest, _ in list(usage.BY_MODEL.scan(txn, day, soul_id)):
            usage.BY_MODEL.delete(txn, join_key(day, soul_id, digest))
    for day in txn.iterate_cooperatively(list(usage.BY_DAY.scan_key_prefixes(txn))):
        usage.BY_DAY.delete(txn, join_key(day, soul_id))


def _delete_request(txn: Txn, key: str, request: tuple[bytes, str]) -> None:
    receipts.REQUESTS.delete(txn, key)
    receipts.STUBS.delete(txn, request[1])


def _delete_label(txn: Txn, key: str, label_digest: str) -> None:
    ENDED_LABELS.delete(txn, key)
    strands.FORMER_IDS.delete(txn, label_digest)


def _delete_incident(txn: Txn, _key: str, incident: incidents.Incident) -> None:
    incidents.resolve_incident(txn, incidents.Cause(incident.code), incident.scope, _RESOLVED_BY)
    incidents.delete_incidents(txn, [incident])


def _has_ended_sender(txn: Txn, _key: str, message: messages.MailMessage) -> bool:
    return message.strand is not None and not STRANDS.has(txn, message.strand)


def _clear_sender(txn: Txn, key: str, message: messages.MailMessage) -> None:
    messages.MAIL_MESSAGES.put(txn, key, structs.replace(message, strand=None))


def _has_ended_peers(txn: Txn, _key: str, member: members.Member) -> bool:
    peer_ids = (*member.wake_senders, *member.failed_recipients)
    return not all(STRANDS.has(txn, peer_id) for peer_id in peer_ids)


def _clear_ended_peers(txn: Txn, _key: str, member: members.Member) -> None:
    senders = member.wake_senders.items()
    member.wake_senders = {each: first_id for each, first_id in senders if STRANDS.has(txn, each)}
    member.failed_recipients = [each for each in member.failed_recipients if STRANDS.has(txn, each)]
    members.save_member(txn, member)
