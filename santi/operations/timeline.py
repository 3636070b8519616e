"""Reading a strand's timeline, a page at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from msgspec import Struct, field

from santi.operations.fields import Position
from santi.operations.paging import Page, Paging, build_cursor_error, read_page
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_estate import views
from santi_estate.errors import Scope
from santi_estate.records import compacts, incidents, timeline, turns
from santi_estate.records.compacts import Compact
from santi_estate.records.effects import Effect
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.records.timeline import MESSAGES, RESULT_IMAGES, RESULTS, Result, Thinking
from santi_estate.records.turns import Turn
from santi_estate.storage.table import Txn
from santi_estate.values import ImagePart
from santi_estate.views import Placed, TimelineEntry, ToolCall

_FAILURE_SUFFIX = "f"  # Follows the position in the page key of a failure.


class TimelineQuery(Paging):
    order: Literal["asc", "desc"] = "asc"
    first: Position = field(name="from", default=1)
    last: Position = field(name="to", default=2**53)


class StrandDetail(Struct):
    strand: Strand
    messages: list[Placed]


class StrandRuntime(Struct):
    strand: Strand
    messages: list[Placed]
    turns: list[Turn]
    thinking: list[Thinking]
    calls: list[ToolCall]
    results: list[Result]
    compacts: list[Compact]
    effects: list[Effect]
    errors: list[incidents.Incident]


async def get_strand(
    runtime: Runtime, principal: Principal, strand_id: str, query: TimelineQuery
) -> Page[StrandDetail]:
    with runtime.estate.read() as txn:
        strand = STRANDS.require(txn, strand_id)
        page = _read_messages(txn, strand, query)
    return Page(StrandDetail(strand, page.content), page.next_query)


async def list_messages(
    runtime: Runtime, principal: Principal, strand_id: str, query: TimelineQuery
) -> Page[list[Placed]]:
    with runtime.estate.read() as txn:
        return _read_messages(txn, STRANDS.require(txn, strand_id), query)


async def list_entries(
    runtime: Runtime, principal: Principal, strand_id: str, query: TimelineQuery
) -> Page[list[TimelineEntry]]:
    """Messages, thinking, calls with their effects, results and failed turns, in one order.

    A `failure` follows the last entry of its turn, and repeats that entry's `seq`.
    """
    with runtime.estate.read() as txn:
        strand = STRANDS.require(txn, strand_id)
        return read_page(query, partial(_iter_rows, txn, strand, query))


async def get_runtime(
    runtime: Runtime, principal: Principal, strand_id: str, query: TimelineQuery
) -> Page[StrandRuntime]:
    """A page of the timeline by kind, with its turns, the active compacts and active errors."""
    with runtime.estate.read() as txn:
        strand = STRANDS.require(txn, strand_id)
        page = _read_entries(txn, strand, query)
        entries = page.content
        positions = [each.seq for each in entries]
        content = StrandRuntime(
            strand=strand,
            messages=[
                views.build_positioned_message(strand.id, e.seq, e.message)
                for e in entries
                if e.message
            ],
            turns=turns.list_turns_in_range(txn, strand.id, min(positions), max(positions))
            if entries
            else [],
            thinking=[each.thinking for each in entries if each.thinking],
            calls=[each.call for each in entries if each.call],
            results=[each.result for each in entries if each.result],
            compacts=compacts.list_active_compacts(txn, strand),
            effects=[each.effect for each in entries if each.effect],
            errors=incidents.list_active_incidents(txn, Scope("strand", strand.id)),
        )
    return Page(content, page.next_query)


async def list_result_images(
    runtime: Runtime, principal: Principal, result_id: str
) -> list[ImagePart]:
    """The images in a call's result, as the model received them."""
    with runtime.estate.read() as txn:
        RESULTS.require(txn, result_id)
        return RESULT_IMAGES.get(txn, result_id) or []


def _read_messages(txn: Txn, strand: Strand, query: TimelineQuery) -> Page[list[Placed]]:
    return read_page(
        query,
        lambda after: (
            (
                str(seq),
                views.build_positioned_message(strand.id, seq, MESSAGES.require(txn, target)),
            )
            for seq, target in _scan_targets(txn, strand, query, after)
            if target.startswith("msg_")
        ),
    )


def _read_entries(txn: Txn, strand: Strand, query: TimelineQuery) -> Page[list[TimelineEntry]]:
    return read_page(
        query,
        lambda after: (
            (str(seq), views.build_timeline_entry(txn, seq, timeline.load_entry(txn, target)))
            for seq, target in _scan_targets(txn, strand, query, after)
        ),
    )


def _iter_rows(
    txn: Txn, strand: Strand, query: TimelineQuery, after: str | None
) -> Iterator[tuple[str, TimelineEntry]]:
    """A page can end between an entry and its failure, so the position of `after` is reread."""
    after_seq = _parse_position(after.removesuffix(_FAILURE_SUFFIX)) if after else None
    is_reversed = query.order == "desc"
    start = None if after_seq is None else str(after_seq + (1 if is_reversed else -1))
    turn = None
    for seq, target in _scan_targets(txn, strand, query, start):
        if turn is None or not turn.first_seq <= seq <= (turn.last_seq or strand.next):
            turn = next(reversed(turns.list_turns_in_range(txn, strand.id, seq, seq)), None)
        rows = [(str(seq), views.build_timeline_entry(txn, seq, timeline.load_entry(txn, target)))]
        if turn and turn.last_seq == seq and turn.is_failure:
            failure = TimelineEntry(seq, "failure", failure=views.build_failure(txn, turn))
            rows.insert(0 if is_reversed else 1, (f"{seq}{_FAILURE_SUFFIX}", failure))
        if seq == after_seq:
            rows = rows[1:] if rows[0][0] == after else []
        yield from rows


def _parse_position(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 16):
        raise build_cursor_error()
    return int(text)


def _scan_targets(
    txn: Txn, strand: Strand, query: TimelineQuery, after: str | None
) -> Iterator[tuple[int, str]]:
    first, last, reverse = query.first, query.last, query.order == "desc"
    if after and reverse:
        last = min(last, _parse_position(after) - 1)
    elif after:
        first = max(first, _parse_position(after) + 1)
    return timeline.iter_entry_ids(txn, strand, first, last, reverse=reverse)
