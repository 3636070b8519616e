"""Creates and verifies the sudo custody, a secret that pairs `runtime/` with its estate."""

import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from santi_estate.errors import InvalidError, NotFoundError
from santi_estate.ids import new_id
from santi_estate.integrity import identity
from santi_estate.integrity.store import (
    OutdatedFormatError,
    Store,
    get_owner_path,
    hold_writer_lock,
)
from santi_estate.records import souls
from santi_estate.records.meta import FORMAT, GENESIS, GENESIS_KEY, Genesis
from santi_estate.storage.disk import clean_up_temporary_estate, rename_durably
from santi_estate.storage.table import Txn


class BootstrapResult(Struct):
    database: str
    sudo: str
    custody_created: bool


def bootstrap_estate(database: Path, sudo: Path) -> BootstrapResult:
    """Create the estate and its custody unless they exist, and verify that they match.

    Each is created by an atomic rename, the custody first. So a killed run leaves nothing, or a
    custody that the next run reuses, and never an estate without one.
    """
    is_custody_new = False
    if not os.path.lexists(database):
        with hold_writer_lock(database):
            if not database.exists():
                is_custody_new = not sudo.exists()
                with create_estate(database, sudo):
                    pass
    try:
        with Store(database, "read") as store:
            verify_custody(store, sudo)
    except OutdatedFormatError:
        with hold_writer_lock(database), Store(database) as store:
            verify_custody(store, sudo)
    return BootstrapResult(str(database), str(sudo), is_custody_new)


def reject_lost_estate(database: Path, sudo: Path) -> None:
    """Raise `NotFoundError` if the estate was lost, so an unattended start creates no new one."""
    if os.path.lexists(database) or not sudo.exists():
        return
    # A first start that was killed leaves an owner file but no marker.
    if not get_owner_path(database).exists() or identity.list_markers(database):
        raise NotFoundError(
            f"There is a custody at {sudo}, but no estate at {database}. "
            "Mount its disk, restore a backup, or run `santi-api bootstrap` for an empty one."
        )


@contextmanager
def create_estate(database: Path, sudo: Path) -> Iterator[Store]:
    """Yield a new store, renamed to `database` if the block succeeds. Requires the writer lock."""
    if not sudo.exists():
        _create_custody(sudo)
    temporary_path = database.with_name(f"{database.name}.new")
    with clean_up_temporary_estate(temporary_path):
        with Store(temporary_path, "create") as store:
            store.write(_write_genesis, read_custody(sudo))
            yield store
            txnid = store.env.info()["last_txnid"]
        rename_durably(temporary_path, database)
    identity.write_closing_marker(database, store.identity, txnid)


def verify_custody(store: Store, sudo: Path) -> str:
    """Return the custody in `sudo`. Raise `InvalidError` if it does not belong to `store`."""
    custody = read_custody(sudo)
    if not hmac.compare_digest(
        derive_fingerprint(custody), store.read_genesis().custody_fingerprint
    ):
        raise InvalidError(
            f"The sudo custody at {sudo} belongs to another estate than {store.path}. "
            "Restore the two from the same copy of runtime/."
        )
    return custody


def read_custody(sudo: Path) -> str:
    try:
        custody = sudo.read_text("utf-8-sig", "replace").strip()
    except FileNotFoundError:
        raise InvalidError(
            f"The sudo custody is missing from {sudo}, and is never replaced. "
            "Restore it from the copy of runtime/ that the estate came from."
        ) from None
    if not re.fullmatch(r"[0-9a-f]{64}", custody):
        raise InvalidError(
            f"{sudo} is not a sudo custody (64 hex digits). Restore it from a backup."
        )
    return custody


def derive_fingerprint(custody: str) -> str:
    return _compute_hmac(custody, b"fingerprint")


def derive_operator_key(custody: str, salt: str) -> str:
    return "santi_" + _compute_hmac(custody, f"operator key{salt}".encode())


def read_operator_key(database: Path, sudo: Path) -> str:
    """Return the current key. A server may be running."""
    custody = read_custody(sudo)
    try:
        with Store(database, "read") as store:
            genesis = store.read_genesis()
    except OutdatedFormatError as error:
        genesis = error.genesis
    return derive_operator_key(custody, genesis.operator_key_salt)


def rotate_operator_key(txn: Txn) -> None:
    """The salt is random, so that a restored estate never returns to a later, revoked key."""
    genesis = GENESIS.require(txn, GENESIS_KEY)
    genesis.operator_key_salt = secrets.token_hex(16)
    GENESIS.put(txn, GENESIS_KEY, genesis)


def _compute_hmac(custody: str, purpose: bytes) -> str:
    return hmac.new(custody.encode(), purpose, hashlib.sha256).hexdigest()


def _create_custody(sudo: Path) -> None:
    temporary_path = sudo.with_name(f"{sudo.name}.new")
    temporary_path.unlink(missing_ok=True)
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_hex(32))
        file.flush()
        os.fsync(file.fileno())
    rename_durably(temporary_path, sudo)


def _write_genesis(txn: Txn, custody: str) -> None:
    GENESIS.put(
        txn, GENESIS_KEY, Genesis(FORMAT, new_id("estate"), derive_fingerprint(custody), txn.now)
    )
    souls.create_soul(txn, souls.DEFAULT)
