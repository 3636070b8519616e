"""The transcript index's schema, and the batches that bring strands up to date in it."""

import time
from typing import Literal, NamedTuple
lazy from sqlite3 import Connection

from msgspec import Struct

from santi.search.database import TOKENIZER, insert_rows, read_markers, write_markers
from santi.search.text import insert_separators
from santi_estate.ids import Timestamp
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.records.timeline import TIMELINE, Call, Entry, Message, Result, iter_entries
from santi_estate.storage.table import Txn, encode_ordinal, join_key

_MAX_ENTRY_CHARS = 1_000_000
_SMALL_INDEX_PAGES = 16_384
_MAX_STALE_RATIO = 0.1
_MERGE_STEP_PAGES = 500
# Limits per write. The bound values must stay under SQLite's limit of 32,766 per statement.
_WRITE_ROWS = 2000
_WRITE_CHARS = 2_000_000
# A row's id is its strand's number, then its position, so a strand is one range of rows.
# The options make each write one segment, and merge segments less often.
SCHEMA = f"""
CREATE VIRTUAL TABLE entries USING fts5(
    text, id UNINDEXED, kind UNINDEXED, created UNINDEXED, {TOKENIZER});
INSERT INTO entries (entries, rank) VALUES
    ('hashsize', {4 * _WRITE_CHARS}), ('automerge', 16), ('crisismerge', 32);
CREATE TABLE strands (
    number INTEGER PRIMARY KEY, strand TEXT UNIQUE, soul TEXT, first INT, last INT, target TEXT)
"""
_SET_CURSORS = """
INSERT INTO strands (strand, soul, first, last, target) VALUES {}
ON CONFLICT (strand) DO UPDATE
SET soul = excluded.soul, last = excluded.last, target = excluded.target
"""
# FTS5 starts a new segment whenever a row's id is lower than the one before.
_ADD_ENTRIES = """
INSERT INTO entries (rowid, text, id, kind, created)
SELECT number << 32 | column2, column3, column4, column5, column6
FROM (VALUES {}) CROSS JOIN strands ON strand = column1 ORDER BY 1
"""

Kind = Literal["incoming", "spoken", "call", "result"]


class Cursor(NamedTuple):
    """A strand's indexed range of positions. `last_entry_id` is the id of the entry at `last`."""

    first: int
    last: int
    last_entry_id: str | None


class Batch(Struct):
    """One write: strands to drop, then cursors to set, then entries to add."""

    stale: list[str] = []
    stale_row_count: int = 0
    strands: dict[str, tuple[str, str, int, int, str | None]] = {}
    rows: list[tuple[str, int, str, str, Kind, Timestamp]] = []
    chars: int = 0

    def is_full(self) -> bool:
        row_count = max(len(self.rows) + self.stale_row_count, len(self.strands))
        return row_count >= _WRITE_ROWS or self.chars >= _WRITE_CHARS

    def drop_strand(self, strand_id: str, cursor: Cursor) -> None:
        self.stale.append(strand_id)
        self.stale_row_count += cursor.last - cursor.first + 1
        if self.strands.pop(strand_id, None):
            self.rows = [row for row in self.rows if row[0] != strand_id]


def read_changes(
    txn: Txn, strand_id: str, cursors: dict[str, Cursor], batch: Batch, deadline: float
) -> bool:
    """Add the strand's new entries, or its removal, to `batch`. False if entries may remain."""
    strand, previous_cursor = STRANDS.get(txn, strand_id), cursors.get(strand_id)
    if previous_cursor and not (strand and _is_cursor_valid(txn, strand, previous_cursor)):
        batch.drop_strand(strand_id, cursors.pop(strand_id))
        previous_cursor = None
    if strand is None:
        return True
    first = (strand.fork or 0) + 1
    _, last, last_entry_id = previous_cursor or (first, first - 1, None)
    done = True
    for seq, entry in iter_entries(txn, strand, last + 1):
        last, last_entry_id = seq, entry.id
        if extracted := _extract_text(entry):
            text = extracted[1][:_MAX_ENTRY_CHARS]
            batch.rows.append((strand_id, seq, text, entry.id, extracted[0], entry.created))
            batch.chars += len(text)
        if batch.is_full() or time.monotonic() > deadline:
            done = False
            break
    if (cursor := Cursor(first, last, last_entry_id)) != previous_cursor:
        cursors[strand_id] = cursor
        batch.strands[strand_id] = (strand_id, strand.soul, *cursor)
    return done


def _is_cursor_valid(txn: Txn, strand: Strand, cursor: Cursor) -> bool:
    """False if the estate was restored, or the parent's entries were transferred to `strand`."""
    row_key = join_key(strand.id, encode_ordinal(cursor.last))
    first = (strand.fork or 0) + 1
    return cursor.first == first and TIMELINE.get(txn, row_key) == cursor.last_entry_id


def _extract_text(entry: Entry) -> tuple[Kind, str] | None:
    match entry:
        case Message():
            return "spoken" if entry.role == "soul" else "incoming", entry.text
        case Call():
            return "call", f"{entry.tool} {entry.arguments}".replace("\\n", " ")
        case Result(output=dict() as output):
            return "result", "\n".join(str(value) for value in output.values() if value)
        case Result():
            return "result", str(entry.output or entry.error or "")
    return None


def read_cursors(db: Connection, strand_ids: list[str]) -> dict[str, Cursor]:
    placeholders = ",".join("?" * len(strand_ids))
    sql = f"SELECT strand, first, last, target FROM strands WHERE strand IN ({placeholders})"
    return {row[0]: Cursor(*row[1:]) for row in db.execute(sql, strand_ids)}


def list_indexed_strand_ids(db: Connection, after: str, limit: int) -> list[str]:
    sql = "SELECT strand FROM strands WHERE strand > ? ORDER BY strand LIMIT ?"
    return [row[0] for row in db.execute(sql, (after, limit))]


def write_batch(db: Connection, batch: Batch) -> None:
    """Use one statement per table, because the thread waits for the GIL after each."""
    _delete_strands(db, batch.stale)
    insert_rows(db, _SET_CURSORS, list(batch.strands.values()))
    rows = [
        (strand, seq, insert_separators(text), *rest) for strand, seq, text, *rest in batch.rows
    ]
    insert_rows(db, _ADD_ENTRIES, rows)


def _delete_strands(db: Connection, strand_ids: list[str]) -> None:
    for strand_id in strand_ids:
        sql = "DELETE FROM strands WHERE strand = ? RETURNING number"
        for (number,) in db.execute(sql, (strand_id,)).fetchall():
            span = (number << 32, (number + 1 << 32) - 1)
            db.execute("DELETE FROM entries WHERE rowid BETWEEN ? AND ?", span)
    if strand_ids:
        write_markers(db, stale=read_markers(db).get("stale", 0) + len(strand_ids))


def merge_segments(db: Connection) -> bool:
    """Run one step of a merge, if one is due. Return whether to call again.

    FTS5 keeps the words of deleted rows until a merge, which rewrites the whole index.
    """
    markers = read_markers(db)
    command = "INSERT INTO entries (entries, rank) VALUES (?, ?)"
    if markers.get("merging"):
        initial_change_count = db.total_changes
        db.execute(command, ("merge", _MERGE_STEP_PAGES))
        if db.total_changes - initial_change_count < 2:  # The command itself counts as one.
            write_markers(db, merging=False)
        return True
    if not _is_merge_due(db, markers.get("stale", 0)):
        return False
    # With a higher `usermerge`, segments written between two steps could end the merge early.
    db.execute(command, ("usermerge", 2))
    db.execute(command, ("merge", -_MERGE_STEP_PAGES))  # A negative count selects all segments.
    write_markers(db, merging=True, stale=0)
    return True


def _is_merge_due(db: Connection, stale_count: int) -> bool:
    if not stale_count:
        return False
    (strand_count,) = db.execute("SELECT count(*) FROM strands").fetchone()
    (page_count,) = db.execute("PRAGMA page_count").fetchone()
    return bool(page_count <= _SMALL_INDEX_PAGES or stale_count >= strand_count * _MAX_STALE_RATIO)
