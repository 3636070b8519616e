"""Cursor pagination."""

import base64
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from santi.concurrency.scanning import (
    Identified,
    RowScanner,
    UnorderedPlan,
    collect_matches,
    collect_with_cheaper_plan,
)
from santi.operations.fields import Limit
from santi_estate.errors import InvalidError
from santi_estate.integrity.committer import Estate
from santi_estate.storage.table import Txn

_MAX_PAGE_BYTES = 4 * 1024 * 1024


class Paging(Struct, kw_only=True):
    limit: Limit = 100
    cursor: Annotated[str, Meta(description="From the `Link` header of the previous page.")] = ""

    @property
    def after(self) -> str | None:
        """The key of the previous page's last row, decoded from `cursor`."""
        try:
            padded = self.cursor + "=" * (-len(self.cursor) % 4)
            return base64.b64decode(padded, b"-_", validate=True).decode() or None
        except ValueError:
            raise build_cursor_error() from None


class Page[T](Struct):
    """One page of a result. `next_query` has the query fields to replace for the next, if any."""

    content: T
    next_query: dict[str, str] | None = None


def read_page[T](
    paging: Paging, scan_rows: Callable[[str | None], Iterable[tuple[str, T]]]
) -> Page[list[T]]:
    """Collect `scan_rows(paging.after)` up to `paging.limit` rows or `_MAX_PAGE_BYTES`."""
    rows: list[T] = []
    size_bytes, last_key = 0, ""
    for key, row in scan_rows(paging.after):
        if len(rows) == paging.limit or size_bytes > _MAX_PAGE_BYTES:
            cursor = base64.urlsafe_b64encode(last_key.encode()).decode().rstrip("=")
            return Page(rows, {"cursor": cursor})
        rows.append(row)
        size_bytes += len(msgspec.msgpack.encode(row))
        last_key = key
    return Page(rows)


async def read_filtered_page[T](
    estate: Estate, paging: Paging, scan_rows: RowScanner[T], is_match: Callable[[Txn, T], bool]
) -> Page[list[T]]:
    """Like `read_page`, for a filter that no index serves."""
    matches = await collect_matches(estate, scan_rows, is_match, paging.limit + 1, paging.after)
    return read_page(paging, lambda _: matches)


async def read_page_with_cheaper_plan[T: Identified](
    estate: Estate,
    paging: Paging,
    scan_rows: RowScanner[T],
    plan: UnorderedPlan[T],
    is_match: Callable[[Txn, T], bool],
) -> Page[list[T]]:
    """Like `read_filtered_page`, for a filter whose index is not in the order of `scan_rows`."""
    matches = await collect_with_cheaper_plan(
        estate, scan_rows, plan, is_match, paging.limit + 1, paging.after
    )
    return read_page(paging, lambda _: matches)


def build_cursor_error() -> InvalidError:
    return InvalidError(
        "`cursor` is invalid. Take it from this list's `Link` header.", field="cursor"
    )
