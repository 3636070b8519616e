"""The list of turns across strands."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from typing import Annotated, Literal

from msgspec import Meta, Struct

from santi.concurrency.scanning import Skip, UnorderedPlan, scan_nested
from santi.operations.paging import Page, read_filtered_page, read_page_with_cheaper_plan
from santi.operations.souls import SoulFilterQuery
from santi.operations.strands import read_titles, require_strand
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_estate.ids import Timestamp, build_id_bound, format_timestamp
from santi_estate.records import turns
from santi_estate.records.souls import SOULS
from santi_estate.records.strands import BY_UPDATE, STRANDS
from santi_estate.records.turns import TURNS, Turn
from santi_estate.storage.table import SEPARATOR, Txn

_CLOCK_TOLERANCE_SECONDS = 86_400
_MIN_TIME = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TIME = datetime(2100, 1, 1, tzinfo=UTC)

_ZonedTime = Annotated[datetime, Meta(tz=True)]
type _Rows = Iterator[tuple[str, Turn]]


class TurnQuery(SoulFilterQuery):
    strand: str | None = None
    failed: Annotated[bool, Meta(description="Only failed turns, without stopped ones.")] = False
    since: Annotated[_ZonedTime | None, Meta(description="The earliest `time`.")] = None


class TurnSummary(Struct, kw_only=True):
    id: str
    time: Timestamp
    strand: str
    title: str | None = None
    soul: str
    status: Literal["running", "completed", "failed", "stopped"]
    provider: str | None
    model: str | None
    error: str | None
    error_code: str | None
    incident: str | None


async def list_turns(
    runtime: Runtime, principal: Principal, query: TurnQuery
) -> Page[list[TurnSummary]]:
    """List turns, newest first. `time` is when a turn began, or with `failed`, when it failed."""
    if query.soul:
        runtime.estate.read_record(SOULS, query.soul)
    if query.strand is not None:
        require_strand(runtime, query.strand)
    since_seconds = min(max(query.since or _MIN_TIME, _MIN_TIME), _MAX_TIME).timestamp()
    since = format_timestamp(since_seconds)
    min_id = build_id_bound("turn", since_seconds)
    max_id = build_id_bound("turn", time.time() + _CLOCK_TOLERANCE_SECONDS)

    def is_match(txn: Txn, turn: Turn) -> bool:
        if _get_time(query, turn) < since or (query.failed and not turn.is_failure):
            return False
        strand = STRANDS.get(txn, turn.strand)  # An ended strand's turns are removed later.
        return strand is not None and query.soul in ("", strand.soul)

    if query.strand is not None:
        scan_rows = partial(_scan_strand_turns, query.strand, since)
    elif query.failed:
        scan_rows = partial(_scan_failed_turns, since)
    else:
        scan_rows = partial(_scan_all_turns, min_id, max_id)
    if query.soul and query.strand is None:
        plan = _build_soul_plan(query, min_id, max_id)
        page = await read_page_with_cheaper_plan(runtime.estate, query, scan_rows, plan, is_match)
    else:
        page = await read_filtered_page(runtime.estate, query, scan_rows, is_match)
    with runtime.estate.read() as txn:
        rows = [_build_summary(txn, query, turn) for turn in page.content]
    titles = await read_titles(runtime, {row.strand for row in rows})
    for row in rows:
        row.title = titles[row.strand]
    return Page(rows, page.next_query)


def _get_time(query: TurnQuery, turn: Turn) -> Timestamp:
    return turn.finished if query.failed and turn.finished else turn.created


def _build_summary(txn: Txn, query: TurnQuery, turn: Turn) -> TurnSummary:
    last_model = turns.find_last_model(txn, turn)
    return TurnSummary(
        id=turn.id,
        time=_get_time(query, turn),
        strand=turn.strand,
        soul=strand.soul if (strand := STRANDS.get(txn, turn.strand)) else "",
        status="stopped" if turn.status == "failed" and not turn.is_failure else turn.status,
        provider=last_model.provider if last_model else None,
        model=last_model.model if last_model else None,
        error=turn.error,
        error_code=turn.error_code,
        incident=turn.incident,
    )


def _build_soul_plan(query: TurnQuery, min_id: str, max_id: str) -> UnorderedPlan[Turn]:
    """The plan has the keys, order and range of `_scan_failed_turns` or `_scan_all_turns`."""
    if query.failed:
        return UnorderedPlan(partial(_scan_soul_turns, query.soul, ""), turns.build_failure_key)
    return UnorderedPlan(
        partial(_scan_soul_turns, query.soul, min_id),
        lambda turn: turn.id,
        lambda turn_id: ("1" if turn_id < max_id else "0") + turn_id,
    )


def _scan_soul_turns(
    soul_id: str, min_id: str, txn: Txn, after: str | None
) -> Iterator[tuple[str, Turn | Skip]]:
    """Strands are in ascending order, so that one that is updated between batches is not missed."""

    def scan_strand(update_key: str, turn_after: str | None) -> Iterator[tuple[str, Turn | Skip]]:
        strand_id = update_key.rpartition(SEPARATOR)[2]
        for key, turn_id in turns.BY_STRAND.scan(txn, strand_id, after=turn_after):
            yield key, TURNS.require(txn, turn_id) if turn_id >= min_id else Skip.NO_ROW

    return scan_nested(lambda key: BY_UPDATE.scan(txn, soul_id, after=key), scan_strand, after)


def _scan_strand_turns(strand_id: str, since: Timestamp, txn: Txn, after: str | None) -> _Rows:
    for key, turn_id in turns.BY_STRAND.scan(txn, strand_id, after=after, reverse=True):
        turn = TURNS.require(txn, turn_id)
        if turn.finished and turn.finished < since:
            return
        yield key, turn


def _scan_failed_turns(since: Timestamp, txn: Txn, after: str | None) -> _Rows:
    for key, _ in turns.FAILED.scan(txn, after=after, reverse=True):
        if key < since:
            return
        yield key, TURNS.require(txn, key.rpartition(SEPARATOR)[2])


def _scan_all_turns(min_id: str, max_id: str, txn: Txn, after: str | None) -> _Rows:
    """Turns imported from v39 have random ids, most of which lie in the future. They come last."""
    if after is None or after < max_id:
        rows = TURNS.scan(txn, after=after or max_id, reverse=True)
        yield from takewhile(lambda row: row[0] >= min_id, rows)
        after = None
    imported_rows = TURNS.scan(txn, after=after, reverse=True)
    yield from takewhile(lambda row: row[0] >= max_id, imported_rows)
