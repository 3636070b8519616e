"""One SQLite file, used on a worker thread and open only while it is in use."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Concatenate
lazy import sqlite3
lazy from sqlite3 import Connection

import trio

from santi.concurrency.exception_groups import unwrap_error
from santi.files.trees import make_directories
from santi.search.text import insert_separators, remove_separators
from santi_estate.errors import InvalidError, UnavailableError

TOKENIZER = "tokenize = 'unicode61 remove_diacritics 2'"
SNIPPET = "-1, '[', ']', '…'"
BATCH_ROWS = 500  # Estate rows read on the event loop without yielding.
_TOKENIZATION_VERSION = 1  # A file with another version is rebuilt.
_MARKERS_SCHEMA = "CREATE TABLE marks (name TEXT PRIMARY KEY, value) WITHOUT ROWID"
_QUERY_ERRORS = ("fts5:", "no such column", "unterminated", "unknown special", "expected integer")


class _CorruptIndexError(Exception):
    """The index file is damaged or has an old tokenization, so it must be rebuilt."""


class Database:
    def __init__(self, path: Path, schema: str) -> None:
        self._path = path
        self._schema = schema
        self._lock = trio.Lock()

    def exists(self) -> bool:
        return self._path.exists()

    async def run_exclusively[R](self, operation: Callable[[], Awaitable[R]]) -> R:
        """Run `operation` under the lock. If the file is corrupt, delete it and retry once."""

        async def run_locked() -> R:
            async with self.lock_file():
                return await operation()

        return await self.retry_if_corrupt(run_locked)

    @asynccontextmanager
    async def lock_file(self) -> AsyncIterator[None]:
        """Delete the file if the block finds it corrupt. Use it within `retry_if_corrupt`."""
        async with self._lock:
            try:
                yield
            except _CorruptIndexError:
                await self.delete_file()
                raise

    async def retry_if_corrupt[R](self, operation: Callable[[], Awaitable[R]]) -> R:
        with suppress(_CorruptIndexError):
            return await operation()
        try:
            return await operation()
        except _CorruptIndexError as error:
            raise self._build_unavailable_error(error) from None

    async def run_transaction[**P, R](
        self, step: Callable[Concatenate[Connection, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `step` in one transaction. The caller must hold the lock."""
        return await trio.to_thread.run_sync(
            self._execute_transaction, lambda db: step(db, *args, **kwargs)
        )

    async def run_concurrently(
        self, task: Callable[[], Awaitable[None]], step: Callable[[Connection], None]
    ) -> None:
        """Run `step` in one transaction while the event loop runs `task`."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.run_transaction, step)
                await task()
        except ExceptionGroup as group:
            raise unwrap_error(group) from None

    async def delete_file(self) -> None:
        try:
            for path in (f"{self._path}-journal", self._path):
                await trio.Path(path).unlink(missing_ok=True)
        except OSError as error:
            raise self._build_unavailable_error(error) from None

    def _execute_transaction[R](self, step: Callable[[Connection], R]) -> R:
        try:
            if not self.exists():
                make_directories(self._path.parent)
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(sqlite3.connect(self._path)) as db, db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("PRAGMA temp_store = MEMORY")
                if db.execute("PRAGMA schema_version").fetchone() == (0,):
                    version = f"PRAGMA user_version = {_TOKENIZATION_VERSION}"
                    db.executescript(f"BEGIN; {version}; {_MARKERS_SCHEMA}; {self._schema}; COMMIT")
                elif db.execute("PRAGMA user_version").fetchone() != (_TOKENIZATION_VERSION,):
                    raise _CorruptIndexError("it has another version's tokenization")
                return step(db)
        except sqlite3.Error as error:
            raise _CorruptIndexError(error) from None
        except OSError as error:
            raise self._build_unavailable_error(error) from None

    def _build_unavailable_error(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"The search index at {self._path} cannot be written ({error}). "
            "Check the directory's owner and the free space, then search again."
        )


def read_markers(db: Connection) -> dict[str, Any]:
    """The index's own state, such as cursors, by name."""
    return dict(db.execute("SELECT name, value FROM marks"))


def write_markers(db: Connection, /, **values: object) -> None:
    db.executemany("REPLACE INTO marks VALUES (?, ?)", values.items())


def insert_rows(db: Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """Execute `sql` once, with placeholders for all `rows` substituted for its `{}`."""
    if rows:
        placeholders = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
        db.execute(sql.format(placeholders), list(chain.from_iterable(rows)))


def execute_query(
    db: Connection, /, expressions: Sequence[str], rows_sql: str, count_sql: str, **values: Any
) -> tuple[Sequence[Any], int]:
    """Return a page of rows and the total, for the first of `expressions` that is valid FTS5.

    The last column of `rows_sql` must be the snippet. `values` must have `limit` and `offset`.
    """
    for expression in expressions:
        values["query"] = insert_separators(expression)
        try:
            rows = db.execute(rows_sql, values).fetchall()
            total = len(rows)
            if values["offset"] or total == values["limit"]:
                (total,) = db.execute(count_sql, values).fetchone()
        except sqlite3.OperationalError as error:
            if not str(error).startswith(_QUERY_ERRORS):
                raise
        else:
            return [(*columns, remove_separators(snippet)) for *columns, snippet in rows], total
    raise InvalidError(
        "Invalid query syntax. Give at least one word, close each quote and parenthesis, and put a "
        "term on both sides of AND, OR and NOT. To search for an operator itself, quote it.",
        field="query",
    )
