"""Table scans of unbounded length, in short transactions between which the event loop runs."""

import enum
import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import trio

from santi_estate.integrity.committer import Estate
from santi_estate.storage.table import Txn

_ROWS_PER_BATCH = 200
_NESTING_SEPARATOR = "\x01"


class Skip(enum.Enum):
    """Yielded in place of a row, so that a seek that found nothing counts towards the batch."""

    NO_ROW = enum.auto()


# Takes a transaction and an exclusive start key, and yields (key, row).
type RowScanner[T] = Callable[[Txn, str | None], Iterable[tuple[str, T | Skip]]]


class Identified(Protocol):
    @property
    def id(self) -> str: ...


@dataclass(frozen=True)
class UnorderedPlan[T]:
    """A second query plan for a descending scan: read a superset of its matches, and sort it."""

    scan_rows: RowScanner[T]  # In any order, and possibly with duplicates.
    get_key: Callable[[T], str]  # Returns the row's key in the descending scan.
    get_sort_key: Callable[[str], str] = str  # For a scan that is not in plain key order.


async def visit_rows[T](
    estate: Estate,
    scan_rows: RowScanner[T],
    visit_row: Callable[[Txn, str, T], bool | None],
    after: str | None = None,
) -> None:
    """Call `visit_row` for each row, until it returns True."""
    for _ in _visit_batches(estate, scan_rows, visit_row, after):
        await trio.lowlevel.checkpoint()


async def collect_matches[T](
    estate: Estate,
    scan_rows: RowScanner[T],
    is_match: Callable[[Txn, T], bool],
    max_count: int,
    after: str | None = None,
) -> list[tuple[str, T]]:
    matches: list[tuple[str, T]] = []
    await visit_rows(estate, scan_rows, _build_collector(matches, is_match, max_count), after)
    return matches


async def collect_with_cheaper_plan[T: Identified](
    estate: Estate,
    scan_rows: RowScanner[T],
    plan: UnorderedPlan[T],
    is_match: Callable[[Txn, T], bool],
    max_count: int,
    after: str | None = None,
) -> list[tuple[str, T]]:
    """Like `collect_matches`, but alternate batches of `plan` and `scan_rows` until either ends.

    This reads at most twice the rows of the cheaper one, plus a batch, and needs no statistics.
    """
    match_by_id: dict[str, tuple[str, T]] = {}
    upper_bound = None if after is None else plan.get_sort_key(after)

    def select_first_matches() -> list[tuple[str, T]]:
        return heapq.nlargest(
            max_count, match_by_id.values(), key=lambda match: plan.get_sort_key(match[0])
        )

    def collect_unordered_row(txn: Txn, _key: str, row: T) -> None:
        key = plan.get_key(row)
        if (upper_bound is None or plan.get_sort_key(key) < upper_bound) and is_match(txn, row):
            match_by_id[row.id] = key, row

    ordered_matches: list[tuple[str, T]] = []
    collect_ordered_row = _build_collector(ordered_matches, is_match, max_count)
    ordered_batches = _visit_batches(estate, scan_rows, collect_ordered_row, after)
    for _ in _visit_batches(estate, plan.scan_rows, collect_unordered_row, None):
        if not next(ordered_batches, False):
            return ordered_matches
        if len(match_by_id) > 2 * max_count:
            match_by_id = {row.id: (key, row) for key, row in select_first_matches()}
        await trio.lowlevel.checkpoint()
    return select_first_matches()


def scan_nested[T](
    scan_outer: Callable[[str | None], Iterable[tuple[str, object]]],
    scan_inner: Callable[[str, str | None], Iterable[tuple[str, T | Skip]]],
    after: str | None,
) -> Iterator[tuple[str, T | Skip]]:
    """Yield the rows of `scan_inner` for each key of `scan_outer`, with keys valid as `after`."""

    def scan_group(outer_key: str, inner_after: str | None) -> Iterator[tuple[str, T | Skip]]:
        for inner_key, row in scan_inner(outer_key, inner_after):
            yield outer_key + _NESTING_SEPARATOR + inner_key, row

    outer_after, _, inner_after = (after or "").partition(_NESTING_SEPARATOR)
    if outer_after:
        yield from scan_group(outer_after, inner_after or None)
    for outer_key, _value in scan_outer(outer_after or None):
        yield outer_key, Skip.NO_ROW
        yield from scan_group(outer_key, None)


def _build_collector[T](
    matches: list[tuple[str, T]], is_match: Callable[[Txn, T], bool], max_count: int
) -> Callable[[Txn, str, T], bool]:
    def collect_row(txn: Txn, key: str, row: T) -> bool:
        if is_match(txn, row):
            matches.append((key, row))
        return len(matches) == max_count

    return collect_row


def _visit_batches[T](
    estate: Estate,
    scan_rows: RowScanner[T],
    visit_row: Callable[[Txn, str, T], bool | None],
    after: str | None,
) -> Iterator[bool]:
    """Yield True between batches, with no transaction open."""
    while True:
        row_count = 0
        with estate.read() as txn:
            for key, row in islice(scan_rows(txn, after), _ROWS_PER_BATCH):
                if not isinstance(row, Skip) and visit_row(txn, key, row):
                    return
                after, row_count = key, row_count + 1
        if row_count < _ROWS_PER_BATCH:
            return
        yield True
