"""Replaces the names and id prefixes in an operation's arguments with ids, before it is called.

An argument, or a field of `query` or `params`, is a reference if `_KIND_BY_NAME` has its name.
Only records in the caller's scope are candidates, so neither a match nor an error reveals others.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs

from santi.concurrency.scanning import collect_matches
from santi.security.principal import AgentPrincipal, Principal, ZonePrincipal
from santi_estate.integrity.committer import Estate
from santi_estate.records import names, receipts, references, zones
from santi_estate.records.strands import Strand
from santi_estate.storage.table import Txn, join_key

_KIND_BY_NAME = {
    **dict.fromkeys(("soul", "soul_id", "souls"), "soul"),
    **dict.fromkeys(("strand", "strand_id", "owner"), "strand"),
    "scope_id": None,
}
# The arguments whose kind is the value of another argument, if the operation has that one.
_KIND_ARGUMENTS = {"owner": "scope", "scope_id": "kind"}

type ReferenceField = tuple[str | None, str]  # The argument that contains it, if any, and its name.


def list_reference_fields(type_hints: Mapping[str, Any]) -> list[ReferenceField]:
    fields: list[ReferenceField] = [(None, name) for name in type_hints if name in _KIND_BY_NAME]
    for container in ("query", "params"):
        field_names = getattr(type_hints.get(container), "__struct_fields__", ())
        fields += [(container, name) for name in field_names if name in _KIND_BY_NAME]
    return fields


def list_unresolved(
    fields: Sequence[ReferenceField], arguments: dict[str, Any]
) -> list[ReferenceField]:
    """Return the `fields` whose value is neither empty nor a full id. It reads no record."""
    return [
        field
        for field in fields
        if (value := _get_value(arguments, field))
        and not (isinstance(value, str) and references.is_full_id(value))
    ]


async def resolve_arguments(
    estate: Estate,
    principal: Principal,
    fields: Sequence[ReferenceField],
    arguments: dict[str, Any],
) -> None:
    for container, name in fields:
        value = _get_value(arguments, (container, name))
        kind = arguments.get(_KIND_ARGUMENTS.get(name, ""), _KIND_BY_NAME[name])
        if kind == "strand":
            request_key = getattr(arguments.get("params"), "request", None)
            value = await _resolve_strand(estate, principal, value, request_key)
        elif kind == "soul" and isinstance(value, list):
            value = [resolve_soul(estate, principal, each) for each in value]
        elif kind == "soul":
            value = resolve_soul(estate, principal, value)
        if container:
            arguments[container] = structs.replace(arguments[container], **{name: value})
        else:
            arguments[name] = value


def resolve_soul(estate: Estate, principal: Principal, reference: str) -> str:
    allowed_ids: Sequence[str] | None = None if principal == "operator" else ()
    if isinstance(principal, AgentPrincipal):
        allowed_ids = (principal.scope.soul,)
    elif isinstance(principal, ZonePrincipal):
        allowed_ids = principal.zone.souls or None
    with estate.read() as txn:
        return references.resolve_soul(txn, reference, allowed_ids)


def build_key_namespace(principal: Principal, strand_id: str) -> str:
    """Return the namespace of the idempotency keys with which `principal` sends to the strand."""
    if isinstance(principal, AgentPrincipal):
        return f"{strand_id} strand:{principal.scope.strand}"
    return strand_id


async def _resolve_strand(
    estate: Estate, principal: Principal, reference: str, request_key: str | None
) -> str:
    """A retry resolves to the strand that accepted its `request_key`.

    Since the first attempt, that strand may have been renamed, or `reference` become ambiguous.
    """
    reference = names.compose_characters(reference)

    def scan_rows(txn: Txn, after: str | None) -> Iterator[tuple[str, Strand]]:
        return references.scan_strands(txn, reference, after)

    def has_accepted_request(txn: Txn, strand: Strand) -> bool:
        key = join_key(build_key_namespace(principal, strand.id), request_key or "")
        return receipts.REQUESTS.has(txn, key) and _is_in_scope(txn, principal, strand)

    def is_candidate(txn: Txn, strand: Strand) -> bool:
        is_match = references.is_strand_match(reference, strand)
        return is_match and _is_in_scope(txn, principal, strand)

    if request_key and (rows := await collect_matches(estate, scan_rows, has_accepted_request, 1)):
        return rows[0][1].id
    rows = await collect_matches(estate, scan_rows, is_candidate, references.MAX_CANDIDATES)
    return references.select_candidate(reference, [strand for _, strand in rows])


def _is_in_scope(txn: Txn, principal: Principal, strand: Strand) -> bool:
    if isinstance(principal, AgentPrincipal):
        return principal.scope.includes_strand(txn, strand.id)
    if isinstance(principal, ZonePrincipal):
        return zones.includes_strand(principal.zone, strand)
    return principal == "operator"


def _get_value(arguments: dict[str, Any], field: ReferenceField) -> Any:
    container, name = field
    return getattr(arguments[container], name) if container else arguments[name]
