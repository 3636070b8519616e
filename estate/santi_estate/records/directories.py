"""Indexes of project directories. Their keys have no timestamp, so a turn never writes to them."""

import hashlib

from santi_estate.storage.table import Table, Txn, join_key

# Key: (directory digest, strand id). Only strands that have a `directory` and no `owner`.
STRANDS_BY_DIRECTORY: Table[None] = Table("strands_by_directory", None)
# Key: (directory digest, soul id).
SOULS_BY_DIRECTORY: Table[None] = Table("souls_by_directory", None)


def hash_directory(directory: str) -> str:
    """A path can exceed `MAX_KEY_BYTES`, so keys contain its digest."""
    return hashlib.sha256(directory.encode(errors="surrogatepass")).hexdigest()


def build_index_key(directory: str | None, record_id: str) -> str | None:
    return join_key(hash_directory(directory), record_id) if directory else None


def update_index(
    txn: Txn, index: Table[None], record_id: str, previous: str | None, current: str | None
) -> None:
    """Move the row of `record_id` from the `previous` directory to the `current` one."""
    if previous_key := build_index_key(previous, record_id):
        index.delete(txn, previous_key)
    if current_key := build_index_key(current, record_id):
        index.put(txn, current_key, None)
