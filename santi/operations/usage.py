"""Reports of tokens and cost."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from santi.concurrency.scanning import visit_rows
from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_estate.errors import InvalidError
from santi_estate.records import strands, turns, usage
from santi_estate.records.souls import SOULS
from santi_estate.storage.table import Txn, join_key

type _Rows = Iterator[tuple[str, DayUsage]]


class UsageQuery(Paging):
    by: Literal["day", "soul", "model", "strand", "tree", "turn", "round"] = "day"
    soul: Annotated[str, Meta(description="For every unit but `turn` and `round`.")] = ""
    strand: Annotated[str, Meta(description="For `strand` and `tree`; `turn` requires it.")] = ""
    turn: Annotated[str, Meta(description="`round` requires it.")] = ""


class DayUsage(Struct, omit_defaults=True):
    """For a soul, a strand or a tree, `day` is the last update, and `tokens` is of all days."""

    day: str
    soul: str
    tokens: usage.Tokens
    cache_hit_rate: float | None
    strand: str | None = None
    turn: str | None = None
    provider: str | None = None
    model: str | None = None
    purpose: usage.Purpose | None = None


async def list_usage(
    runtime: Runtime, principal: Principal, query: UsageQuery
) -> Page[list[DayUsage]]:
    """Tokens and cost by UTC day and soul, or as `by` selects, newest first."""
    filters = _FILTERS[query.by]
    for name in ("soul", "strand", "turn"):
        if getattr(query, name) and name not in filters:
            raise InvalidError(f"`{name}` does not apply to by={query.by}. Omit it.", field=name)
    if len(filters) == 1 and filters != ("soul",) and not getattr(query, filters[0]):
        raise InvalidError(f"by={query.by} requires `{filters[0]}`.", field=filters[0])
    if query.soul:
        runtime.estate.read_record(SOULS, query.soul)
    if query.by == "soul":
        return read_page(query, partial(_iter_souls, await _sum_by_soul(runtime, query.soul)))
    with runtime.estate.read() as txn:
        return read_page(query, partial(_SCANNERS[query.by], txn, query))


def _build_row(timestamp: str, soul: str, tokens: usage.Tokens, **fields: str | None) -> DayUsage:
    rate = round(tokens.cached / tokens.input, 4) if tokens.input else None
    return DayUsage(timestamp[:10], soul, tokens, rate, **fields)  # type: ignore[arg-type]


def _iter_days(txn: Txn, query: UsageQuery, after: str | None) -> _Rows:
    for row_key, row in usage.iter_daily_usage(txn, query.soul, after):
        yield row_key, _build_row(row.day, row.soul, row.tokens)


async def _sum_by_soul(runtime: Runtime, soul_id: str) -> list[tuple[str, usage.DayUsage]]:
    """A soul's total has the key of its newest daily row, so the keys descend."""
    totals: dict[str, tuple[str, usage.DayUsage]] = {}

    def add_row(txn: Txn, row_key: str, row: usage.DayUsage) -> None:
        if row.soul in totals:
            totals[row.soul][1].tokens += row.tokens
        else:
            totals[row.soul] = row_key, row

    await visit_rows(
        runtime.estate, lambda txn, after: usage.iter_daily_usage(txn, soul_id, after), add_row
    )
    return list(totals.values())


def _iter_souls(totals: list[tuple[str, usage.DayUsage]], after: str | None) -> _Rows:
    for row_key, total in totals:
        if after is None or row_key < after:
            yield row_key, _build_row(total.day, total.soul, total.tokens)


def _iter_models(txn: Txn, query: UsageQuery, after: str | None) -> _Rows:
    for day_key, row in usage.iter_daily_usage(txn, query.soul, after):
        for model_key, each in usage.list_model_usage(txn, row):
            row_key = join_key(day_key, model_key)
            if after is None or row_key < after:
                names = {"provider": each.provider, "model": each.model}
                yield row_key, _build_row(row.day, row.soul, each.tokens, **names)


def _iter_strands(txn: Txn, query: UsageQuery, after: str | None) -> _Rows:
    if query.strand:
        rows = iter([(query.strand, strands.STRANDS.require(txn, query.strand))])
    else:
        rows = strands.iter_recent_strands(txn, query.soul, after)
    for row_key, strand in rows:
        tokens = strand.usage + strand.descendant_usage if query.by == "tree" else strand.usage
        if query.soul in ("", strand.soul):
            yield row_key, _build_row(strand.updated, strand.soul, tokens, strand=strand.id)


def _iter_turns(txn: Txn, query: UsageQuery, after: str | None) -> _Rows:
    strand = strands.STRANDS.require(txn, query.strand)
    for row_key, turn_id in turns.BY_STRAND.scan(txn, strand.id, after=after, reverse=True):
        turn = turns.TURNS.require(txn, turn_id)
        row = _build_row(turn.created, strand.soul, turn.usage, strand=strand.id, turn=turn.id)
        yield row_key, row


def _iter_rounds(txn: Txn, query: UsageQuery, after: str | None) -> _Rows:
    turn = turns.TURNS.require(txn, query.turn)
    strand = strands.STRANDS.require(txn, turn.strand)
    for row_key, each in usage.ROUNDS.scan(txn, turn.id, after=after, reverse=True):
        names = {"provider": each.provider, "model": each.model, "purpose": each.purpose}
        ids = {"strand": strand.id, "turn": turn.id}
        yield row_key, _build_row(each.day, strand.soul, each.tokens, **names, **ids)


_SCANNERS = {
    "day": _iter_days,
    "model": _iter_models,
    "strand": _iter_strands,
    "tree": _iter_strands,
    "turn": _iter_turns,
    "round": _iter_rounds,
}
# The filters that each value of `by` accepts.
_FILTERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("day", "soul", "model"), ("soul",)),
    **dict.fromkeys(("strand", "tree"), ("soul", "strand")),
    "turn": ("strand",),
    "round": ("turn",),
}
