"""Incidents, which the API calls errors."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_contract.constants import SCOPE_KINDS
from santi_estate.errors import InvalidError
from santi_estate.records import copy_incidents, souls, strands
from santi_estate.records.incidents import ACTIVE, BY_SCOPE, INCIDENTS, Incident


class ErrorQuery(Paging):
    all: Annotated[bool, Meta(description="Include resolved incidents, newest first.")] = False


class Acknowledged(Struct):
    acknowledged: int


async def list_active_errors(
    runtime: Runtime, principal: Principal, query: ErrorQuery
) -> Page[list[Incident]]:
    """Every active incident, in any scope."""
    with runtime.estate.read() as txn:
        if query.all:
            return read_page(query, lambda after: INCIDENTS.scan(txn, after=after, reverse=True))
        return read_page(
            query,
            lambda after: (
                (key, INCIDENTS.require(txn, each)) for key, each in ACTIVE.scan(txn, after=after)
            ),
        )


async def acknowledge_errors(runtime: Runtime, principal: Principal) -> Acknowledged:
    """Resolve `runtime.copy.unprotected`. Other incidents resolve when their cause clears."""
    return Acknowledged(int(await runtime.estate.commit(copy_incidents.acknowledge_unprotected)))


async def subscribe_to_errors(runtime: Runtime, principal: Principal) -> AsyncIterator[bytes]:
    return runtime.events.subscribe_to_errors()


async def list_errors(
    runtime: Runtime, principal: Principal, kind: str, scope_id: str, query: Paging
) -> Page[list[Incident]]:
    """A scope's incidents, active and resolved, the newest first."""
    if kind not in SCOPE_KINDS:
        raise InvalidError(f"`kind` must be one of: {', '.join(SCOPE_KINDS)}.", field="kind")
    with runtime.estate.read() as txn:
        if kind in ("soul", "strand"):
            (souls.SOULS if kind == "soul" else strands.STRANDS).require(txn, scope_id)
        return read_page(
            query,
            lambda after: (
                (each, INCIDENTS.require(txn, each))
                for each, _ in BY_SCOPE.scan(txn, kind, scope_id, after=after, reverse=True)
            ),
        )


async def list_strand_errors(
    runtime: Runtime, principal: Principal, strand_id: str, query: Paging
) -> Page[list[Incident]]:
    return await list_errors(runtime, principal, "strand", strand_id, query)
