"""Strands: creating, listing, forking, ending and subscribing to them."""

import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from typing import Annotated

import trio
from msgspec import UNSET, Meta, Struct, UnsetType

from santi.concurrency.pacing import STEP_SECONDS
from santi.concurrency.scanning import RowScanner, Skip, UnorderedPlan, scan_nested
from santi.files.projects import normalize_directory, select_implicit_directory
from santi.operations import zone_access
from santi.operations.paging import Page, read_filtered_page, read_page_with_cheaper_plan
from santi.operations.souls import SoulFilterQuery, validate_changes
from santi.runtime import Runtime
from santi.security.principal import AgentPrincipal, Principal, ZonePrincipal
from santi.streams.frames import Open
from santi_estate import titles
from santi_estate.ceremonies import forks
from santi_estate.errors import ForbiddenError, InvalidError
from santi_estate.ids import new_id
from santi_estate.records import directories, names, souls, strands
from santi_estate.storage.table import SEPARATOR, Txn, join_key

_REMOVAL_TIMEOUT_SECONDS = 30
_OWN_DIRECTORY_GROUP = " "  # Sorts before every soul id.
_CLIENT_DIRECTORY_DESCRIPTION = (
    "The default for `directory`. Ignored if it is missing, is inside the santi home, or contains "
    "that or the user's home."
)


class NewStrand(Struct):
    soul: str | None = None
    name: str | None = None
    directory: Annotated[str | None, Meta(description="The project directory's path.")] = None
    client_directory: Annotated[str | None, Meta(description=_CLIENT_DIRECTORY_DESCRIPTION)] = None


class StrandQuery(SoulFilterQuery):
    label: Annotated[str, Meta(description="Only strands whose label has this prefix.")] = ""
    owner: Annotated[str, Meta(description="Only this strand's children, oldest first.")] = ""
    directory: Annotated[
        str, Meta(description="Only strands with this project directory, without sub-agents.")
    ] = ""


class OneStrand(Struct):
    strand: strands.Strand


class Ended(Struct):
    strand: str
    removed: bool  # False while what it owned is still being removed.


class StrandSettings(Struct):
    """An omitted field is unchanged, and null makes a field inherit the soul's value."""

    name: str | UnsetType | None = UNSET
    provider: str | UnsetType | None = UNSET
    approvals: bool | UnsetType | None = UNSET
    directory: str | UnsetType | None = UNSET


async def create_strand(runtime: Runtime, principal: Principal, params: NewStrand) -> OneStrand:
    soul = params.soul or souls.DEFAULT
    name = None if params.name is None else names.normalize_name(params.name)
    directory = None
    if params.directory is not None:
        _require_operator(principal)
        directory = normalize_directory(params.directory)
    elif params.client_directory and principal == "operator":
        directory = select_implicit_directory(params.client_directory, runtime.settings.home)

    def store_strand(txn: Txn) -> strands.Strand:
        strand = strands.create_strand(txn, soul)
        if directory or name:
            strands.set_directory(txn, strand, directory)
            strands.set_name(txn, strand, name)
            strands.save_strand(txn, strand)
        return strand

    return OneStrand(await runtime.estate.commit(store_strand))


async def list_strands(
    runtime: Runtime, principal: Principal, query: StrandQuery
) -> Page[list[strands.Strand]]:
    """List strands, most recently updated first. With `label`, the order is by soul and label."""
    if query.directory and not (query.directory.startswith("/") and query.directory.isprintable()):
        raise InvalidError("`directory` must be an absolute, printable path.", field="directory")
    directory = query.directory and os.path.realpath(query.directory)

    def is_match(txn: Txn, strand: strands.Strand) -> bool:
        return not directory or (
            strand.owner is None and strands.get_directory(txn, strand) == directory
        )

    scan_rows = _select_scanner(runtime, principal, query)
    if directory and not (query.owner or query.label or _get_only_visible_id(principal)):
        plan = UnorderedPlan[strands.Strand](
            partial(_scan_directory_candidates, directory, query.soul),
            lambda strand: join_key(strand.updated, strand.id),
        )
        page = await read_page_with_cheaper_plan(runtime.estate, query, scan_rows, plan, is_match)
    else:
        page = await read_filtered_page(runtime.estate, query, scan_rows, is_match)
    title_by_id = await read_titles(runtime, [strand.id for strand in page.content])
    for strand in page.content:
        strand.title = title_by_id[strand.id]
    return page


def _get_only_visible_id(principal: Principal) -> str | None:
    """Return the strand id of an agent that may list no other strand."""
    if isinstance(principal, AgentPrincipal) and not principal.scope.covers_soul:
        return principal.scope.strand
    return None


def _select_scanner(
    runtime: Runtime, principal: Principal, query: StrandQuery
) -> RowScanner[strands.Strand]:
    if own_id := _get_only_visible_id(principal):
        own = require_strand(runtime, own_id)
        is_match = not query.owner and (own.label or "").startswith(query.label)
        return lambda _txn, _after: [(own.id, own)] if is_match else []
    if query.soul:
        runtime.estate.read_record(souls.SOULS, query.soul)
    if query.owner:
        require_strand(runtime, query.owner)
        return lambda txn, after: strands.iter_children(txn, query.owner, after)
    if query.label and not query.soul:
        return lambda txn, after: _iter_all_souls_by_label(txn, query.label, after)
    if query.label:
        return lambda txn, after: strands.iter_by_label(txn, query.soul, query.label, after)
    return lambda txn, after: strands.iter_recent_strands(txn, query.soul, after)


def _scan_directory_candidates(
    directory: str, soul_filter: str, txn: Txn, after: str | None
) -> Iterator[tuple[str, strands.Strand | Skip]]:
    """Yield the strands that set `directory`, then those of the souls that set it."""
    digest = directories.hash_directory(directory)

    def scan_groups(group_after: str | None) -> Iterator[tuple[str, None]]:
        if group_after is None:
            yield _OWN_DIRECTORY_GROUP, None
        yield from directories.SOULS_BY_DIRECTORY.scan(txn, digest, after=group_after)

    def scan_group(
        group: str, row_after: str | None
    ) -> Iterator[tuple[str, strands.Strand | Skip]]:
        if group == _OWN_DIRECTORY_GROUP:
            rows = directories.STRANDS_BY_DIRECTORY.scan(txn, digest, after=row_after)
        elif soul_filter in ("", group):
            # Ascending, so that a strand that is updated between batches is not missed.
            rows = strands.BY_UPDATE.scan(txn, group, after=row_after)
        else:
            return
        for key, _ in rows:
            strand = strands.STRANDS.require(txn, key.rpartition(SEPARATOR)[2])
            yield key, strand if soul_filter in ("", strand.soul) else Skip.NO_ROW

    return scan_nested(scan_groups, scan_group, after)


def _iter_all_souls_by_label(
    txn: Txn, label_prefix: str, after: str | None
) -> Iterator[tuple[str, strands.Strand | Skip]]:
    """Seek to `label_prefix` in each soul that has labels, starting with the soul of `after`."""
    soul_key = after.partition(SEPARATOR)[0] if after else None
    while row := next(strands.BY_LABEL.scan(txn, after=soul_key), None):
        soul_id = row[0].partition(SEPARATOR)[0]
        yield from strands.iter_by_label(txn, soul_id, label_prefix, after)
        soul_key = soul_id + "\x01"  # Sorts after all of this soul's keys.
        yield soul_key, Skip.NO_ROW


async def read_titles(runtime: Runtime, strand_ids: Iterable[str]) -> dict[str, str | None]:
    """A first message can have megabytes, so this yields to the event loop on a time budget."""
    title_by_id: dict[str, str | None] = {}
    deadline = time.monotonic() + STEP_SECONDS
    for strand_id in strand_ids:
        if time.monotonic() > deadline:
            await trio.lowlevel.checkpoint()
            deadline = time.monotonic() + STEP_SECONDS
        with runtime.estate.read() as txn:
            strand = strands.STRANDS.get(txn, strand_id)  # It may have ended meanwhile.
            title_by_id[strand_id] = titles.build_title(txn, strand) if strand else None
    return title_by_id


async def configure_strand(
    runtime: Runtime, principal: Principal, strand_id: str, params: StrandSettings
) -> OneStrand:
    if params.directory is not UNSET:
        _require_operator(principal)
    changes = validate_changes(runtime, params)
    return OneStrand(await runtime.estate.commit(strands.configure_strand, strand_id, changes))


async def end_strand(runtime: Runtime, principal: Principal, strand_id: str) -> Ended:
    """Remove an idle strand and all that it owns. Shared entries are transferred to its forks."""
    return Ended(strand_id, await runtime.remover.end_strand(strand_id, _REMOVAL_TIMEOUT_SECONDS))


async def fork_strand(runtime: Runtime, principal: Principal, strand_id: str) -> OneStrand:
    """Create a strand with this one's finished history and a copy of its workspace."""
    child_id = new_id("ss")
    require_strand(runtime, strand_id)
    try:
        # First, so that no fork exists without its memory.
        await trio.to_thread.run_sync(runtime.workspaces.copy_strand, strand_id, child_id)
        return OneStrand(await runtime.estate.commit(forks.fork_strand, strand_id, child_id))
    except BaseException:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(runtime.workspaces.remove_strand, child_id)
        raise


async def subscribe_to_strand(
    runtime: Runtime, principal: Principal, strand_id: str, last_event_id: str
) -> AsyncIterator[bytes]:
    """Resumes after `Last-Event-ID`, or sends `resync` if that event is no longer buffered.

    A zone receives text, thinking and tool names, but no tool arguments or output.
    """
    if isinstance(principal, ZonePrincipal):
        zone_access.require_strand(runtime, principal, strand_id)
    require_strand(runtime, strand_id)

    def build_snapshot() -> Open:
        strand = require_strand(runtime, strand_id)
        text = runtime.scheduler.get_streamed_text(strand.turn or "")
        return Open(resumed=False, next=strand.next, turn=strand.turn, text=text)

    chunks = runtime.events.subscribe(strand_id, last_event_id, build_snapshot)
    if isinstance(principal, ZonePrincipal):
        return zone_access.filter_stream(runtime, principal, chunks)
    return chunks


def _require_operator(principal: Principal) -> None:
    if principal != "operator":
        raise ForbiddenError("Only the operator sets `directory`. Omit it.", field="directory")


def require_strand(runtime: Runtime, strand_id: str) -> strands.Strand:
    return runtime.estate.read_record(strands.STRANDS, strand_id)
