"""Forward-only migration of an older estate to the current format.

A new table or a new field with a default needs no migration. Any other change increments
`meta.FORMAT` and adds an entry to `MIGRATIONS`.
"""

from collections.abc import Callable

from msgspec import Struct, structs

from santi_estate.mail import messages
from santi_estate.records import directories, fork_shortcuts, meta, souls, strands, turns
from santi_estate.storage.table import Table, Txn


def _build_format_2_indexes(txn: Txn) -> None:
    """Index the strands of all souls, the shortcuts between forks, and threads by latest reply."""
    for _, strand in strands.STRANDS.scan(txn):
        strands.add_to_update_indexes(txn, strand)
    fork_shortcuts.index_all_forks(txn)
    messages.index_latest_replies(txn)


def _build_format_3_indexes(txn: Txn) -> None:
    """Index the failed turns, the names of strands, and the directories of strands and souls."""
    for _, turn in turns.TURNS.scan(txn):
        turns.index_if_failed(txn, turn)
    for _, strand in strands.STRANDS.scan(txn):
        strands.set_name(txn, strand, strand.name)
        strands.set_directory(txn, strand, strand.directory)
    for soul_id, soul in souls.SOULS.scan(txn):
        directories.update_index(txn, directories.SOULS_BY_DIRECTORY, soul_id, None, soul.directory)


# Keyed by source format.
MIGRATIONS: dict[int, Callable[[Txn], None]] = {
    1: _build_format_2_indexes,
    2: _build_format_3_indexes,
}


class _FormatVersion(Struct):
    """The one field of the genesis that every format has."""

    format: int


_FORMAT_VERSION: Table[_FormatVersion] = Table(meta.GENESIS.name, _FormatVersion)


def read_format(txn: Txn) -> int | None:
    version = _FORMAT_VERSION.get(txn, meta.GENESIS_KEY)
    return None if version is None else version.format


def migrate_one_format(txn: Txn) -> bool:
    """Migrate by one format, atomically with its version. Return False if already current."""
    current = _FORMAT_VERSION.require(txn, meta.GENESIS_KEY).format
    if current == meta.FORMAT:
        return False
    MIGRATIONS[current](txn)
    genesis = meta.GENESIS.require(txn, meta.GENESIS_KEY)
    meta.GENESIS.put(txn, meta.GENESIS_KEY, structs.replace(genesis, format=current + 1))
    return True
