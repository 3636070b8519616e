"""The query of the transcript index."""

import json
from collections.abc import Sequence
lazy from sqlite3 import Connection

from msgspec import Struct

from santi.search.database import SNIPPET, execute_query
from santi.search.transcript_batches import Kind
from santi_estate.ids import Timestamp

_STRAND_ROW = "FROM strands WHERE number = entries.rowid >> 32"
_VISIBLE_STRANDS = "FROM json_each(:positions) CROSS JOIN strands ON strand = key"
_SOUL_FILTER = f"AND (SELECT soul {_STRAND_ROW}) = :soul"
# FTS5 seeks to the rowid range. The IN test is a cheap filter before the exact one.
_POSITION_FILTER = f"""
AND entries.rowid >= (SELECT min(number) << 32 {_VISIBLE_STRANDS})
AND entries.rowid < (SELECT max(number) + 1 << 32 {_VISIBLE_STRANDS})
AND entries.rowid >> 32 IN (SELECT number {_VISIBLE_STRANDS})
AND entries.rowid & 0xffffffff <= (
    SELECT value FROM json_each(:positions) WHERE key = (SELECT strand {_STRAND_ROW}))
"""
# `ORDER BY rank` would score and sort every match before the filters. The second scan computes
# the page's snippets; the unary plus prevents a seek per row, each of which would expand prefixes.
_ROWS_SQL = f"""
WITH page AS MATERIALIZED (
    SELECT entries.rowid AS row_id, bm25(entries) AS score {{}}
    ORDER BY score, row_id LIMIT :limit OFFSET :offset)
SELECT (SELECT strand {_STRAND_ROW}), (SELECT soul {_STRAND_ROW}), entries.rowid & 0xffffffff,
    id, kind, created, snippet(entries, {SNIPPET}, 16)
FROM entries WHERE EXISTS (SELECT * FROM page) AND entries MATCH :query
AND entries.rowid BETWEEN (SELECT min(row_id) FROM page) AND (SELECT max(row_id) FROM page)
AND +entries.rowid IN (SELECT row_id FROM page)
ORDER BY (SELECT score FROM page WHERE row_id = entries.rowid), entries.rowid
"""


class Hit(Struct):
    strand: str
    soul: str
    seq: int
    id: str
    kind: Kind
    created: Timestamp
    snippet: str


def query_hits(
    db: Connection,
    expressions: Sequence[str],
    *,
    soul: str | None,
    visible_positions: dict[str, int] | None,
    limit: int,
    offset: int,
) -> tuple[list[Hit], int]:
    """Return a page of hits and the total. `visible_positions` has each strand's last position."""
    source = "FROM entries WHERE entries MATCH :query "
    source += _POSITION_FILTER if visible_positions else ""
    source += "" if soul is None else _SOUL_FILTER
    rows, total = execute_query(
        db,
        expressions,
        _ROWS_SQL.format(source),
        f"SELECT count(*) {source}",
        soul=soul,
        positions=json.dumps(visible_positions),
        limit=limit,
        offset=offset,
    )
    return [Hit(*row) for row in rows], total
