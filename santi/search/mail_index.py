"""The mail search index. Message ids increase, so its cursor is the last indexed id."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
lazy from sqlite3 import Connection

from santi.search.database import (
    BATCH_ROWS,
    SNIPPET,
    TOKENIZER,
    Database,
    execute_query,
    read_markers,
    write_markers,
)
from santi.search.text import insert_separators, list_fts5_expressions
from santi_estate.integrity.committer import Estate
from santi_estate.mail import messages, purge
from santi_estate.records.meta import GENESIS, GENESIS_KEY
from santi_estate.storage.table import Txn, encode_ordinal

_SCHEMA_VERSION = 2
_BATCH_CHARS = 2_000_000
_SCHEMA = f"""
CREATE VIRTUAL TABLE letters USING fts5(subject, body, {TOKENIZER});
CREATE TABLE received (
    address TEXT, id INTEGER, project TEXT, PRIMARY KEY (address, id)) WITHOUT ROWID
"""
_MATCH_SQL = """
FROM letters CROSS JOIN received ON address = :address AND id = letters.rowid
WHERE letters MATCH :query AND (:project IS NULL OR project = :project)
"""
_ROWS_SQL = f"""
SELECT id, snippet(letters, {SNIPPET}, 8) {_MATCH_SQL} ORDER BY rank LIMIT :limit OFFSET :offset
"""
_COUNT_SQL = f"SELECT count(*) {_MATCH_SQL}"


class MailIndex:
    def __init__(self, estate: Estate, directory: Path) -> None:
        self._estate = estate
        self._database = Database(directory / "mail.sqlite", _SCHEMA)

    async def search(
        self, query: str, address: str, project: str | None, limit: int, offset: int
    ) -> tuple[Sequence[tuple[int, str]], int]:
        """Return (id, snippet) pairs and the total, over all mail committed before the call."""
        values = {"address": address, "project": project, "limit": limit, "offset": offset}
        expressions = list_fts5_expressions(query)

        async def update_and_query() -> tuple[Sequence[Any], int]:
            await self._catch_up()
            return await self._database.run_transaction(
                execute_query, expressions, _ROWS_SQL, _COUNT_SQL, **values
            )

        return await self._database.run_exclusively(update_and_query)

    async def update_index(self) -> None:
        await self._database.run_exclusively(self._catch_up)

    async def delete_file(self) -> None:
        await self._database.run_exclusively(self._database.delete_file)

    async def _catch_up(self) -> None:
        markers = await self._database.run_transaction(read_markers)
        cursor = markers.get("cursor", 0)
        with self._estate.read() as txn:
            last_id, lineage = messages.get_last_id(txn), _get_lineage(txn)
            stale = markers.get("lineage") != lineage or markers.get(
                "anchor"
            ) != _get_anchor_timestamp(txn, cursor)
        if markers and (stale or cursor > last_id):
            await self._database.delete_file()
            cursor = 0
        while cursor < last_id:
            with self._estate.read() as txn:
                batch = _read_batch(txn, cursor)
                cursor = batch[-1][0].id if batch else last_id
                anchor = _get_anchor_timestamp(txn, cursor)
            await self._database.run_transaction(
                _insert_batch, batch, cursor=cursor, anchor=anchor, lineage=lineage
            )


def _get_lineage(txn: Txn) -> str:
    """Differs between estates and after each purge. A mismatch deletes the index file."""
    return f"{_SCHEMA_VERSION} {GENESIS.require(txn, GENESIS_KEY).id} {purge.get_purge_count(txn)}"


def _get_anchor_timestamp(txn: Txn, cursor: int) -> str:
    """Detects a restore: the estate then reuses message ids, but with different timestamps."""
    message = messages.get_message(txn, cursor)
    return message.created if message else ""


def _read_batch(txn: Txn, cursor: int) -> list[tuple[messages.MailMessage, str]]:
    batch, char_count, row_count = [], 0, 0
    for _, message in messages.MAIL_MESSAGES.scan(txn, after=encode_ordinal(cursor)):
        body = messages.read_body(txn, message)
        batch.append((message, body))
        char_count, row_count = char_count + len(body), row_count + len(message.recipients)
        if char_count >= _BATCH_CHARS or row_count >= BATCH_ROWS:
            break
    return batch


def _insert_batch(
    db: Connection, /, batch: list[tuple[messages.MailMessage, str]], **markers: object
) -> None:
    db.executemany(
        "INSERT INTO letters (rowid, subject, body) VALUES (?, ?, ?)",
        [
            (message.id, insert_separators(message.subject), insert_separators(body))
            for message, body in batch
        ],
    )
    db.executemany(
        "INSERT INTO received VALUES (?, ?, ?)",
        [
            (address, message.id, message.project)
            for message, _ in batch
            for address in message.recipients
        ],
    )
    write_markers(db, **markers)
