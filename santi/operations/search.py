"""Search over strands' transcripts."""

from typing import Annotated

from msgspec import Meta, Struct

from santi.operations.fields import Limit, WaitSeconds
from santi.operations.paging import Page
from santi.runtime import Runtime
from santi.search.transcript_query import Hit
from santi.search.transcripts import IndexingTimeoutError
from santi.security.principal import Principal
from santi_estate.records.souls import SOULS


class SearchQuery(Struct, kw_only=True):
    query: Annotated[str, Meta(description="In the syntax of SQLite's FTS5, unless `plain`.")]
    plain: Annotated[
        bool, Meta(description="Match each word as a prefix. Only quotes are syntax.")
    ] = False
    soul: str | None = None
    strand: str | None = None
    limit: Limit = 20
    offset: Annotated[int, Meta(ge=0, le=2**53)] = 0
    wait_seconds: Annotated[
        WaitSeconds | None,
        Meta(
            description="Return `indexing_percent` if indexing is unfinished after this time. "
            "By default, and with `strand`, the request waits for the index."
        ),
    ] = None


class Found(Struct, omit_defaults=True):
    hits: list[Hit]
    total: int
    indexing_percent: Annotated[
        int | None,
        Meta(description="Set if `wait_seconds` passed before the search ran. Repeat the request."),
    ] = None


async def search_transcripts(
    runtime: Runtime, principal: Principal, query: SearchQuery
) -> Page[Found]:
    """Messages, calls and results, best match first."""
    if query.soul is not None:
        runtime.estate.read_record(SOULS, query.soul)
    try:
        hits, total = await runtime.search.transcripts.search(
            query.query,
            is_plain=query.plain,
            soul=query.soul,
            strand=query.strand,
            limit=query.limit,
            offset=query.offset,
            timeout_seconds=query.wait_seconds,
        )
    except IndexingTimeoutError as error:
        return Page(Found([], 0, error.percent))
    next_offset = query.offset + query.limit
    return Page(Found(hits, total), {"offset": str(next_offset)} if next_offset < total else None)
