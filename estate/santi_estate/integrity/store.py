"""Opens, locks and verifies the LMDB file, and runs single transactions on it."""

import contextlib
import fcntl
import logging
import os
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Concatenate, Literal, Self

import lmdb

from santi_estate.errors import (
    CORRUPTION_REMEDY,
    ConflictError,
    CorruptEstateError,
    InvalidError,
    NotFoundError,
    SantiError,
    UnavailableError,
)
from santi_estate.ids import format_timestamp
from santi_estate.integrity import formats, identity, readers, witness
from santi_estate.integrity.headers import CorruptFileError, invalidate_older_header, read_headers
from santi_estate.integrity.pages import AdvanceProgress, Snapshot
from santi_estate.integrity.schema import TABLES
from santi_estate.records import meta
from santi_estate.storage.disk import open_companion_file
from santi_estate.storage.lazy_verification import LeafVerifier
from santi_estate.storage.table import Txn

# Called at the start of each stage of a long operation, with its label and total work units.
Progress = Callable[[str, int], AdvanceProgress]

SQLITE_MAGIC = b"SQLite format 3\0"
_RESTORE_REMEDY = "It was left untouched. Restore runtime/ from a backup."
_CORRUPTION_ERRORS = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
)
_REMEDIES: dict[type, str] = {
    lmdb.MapFullError: "Its memory map is full: raise `ulimit -v`, or run `santi-api shrink`.",
    lmdb.PanicError: "Its header could not be written: check the disk, and start the server again.",
}
_LOCK_FILE_BYTES = 8192
# The number of records that a normal open verifies, smallest tables first. A page counts as 4.
_EAGER_VERIFY_RECORDS = 100_000
_log = logging.getLogger(__name__)


class OutdatedFormatError(InvalidError):
    """The estate is valid, but needs a migration, which only a writer can run."""

    def __init__(self, message: str, genesis: meta.Genesis) -> None:
        super().__init__(message)
        self.genesis = genesis


@contextlib.contextmanager
def hold_writer_lock(database: Path) -> Iterator[None]:
    """Hold the exclusive writer lock of `database`, which need not exist yet."""
    fd = open_companion_file(database, get_owner_path(database))
    try:
        _lock_for_writing(fd, database)
        yield
    finally:
        os.close(fd)


def _lock_for_writing(fd: int, database: Path) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConflictError(
            f"Another santi-api is using the estate at {database}. "
            "Stop it, or set SANTI_HOME to another directory."
        ) from None


def get_owner_path(database: Path) -> Path:
    return Path(f"{database.resolve()}-owner")


class Store:
    """An open estate file. A writer must hold `hold_writer_lock`; readers need no lock.

    Opening verifies the file before anything is written to it. Every record is verified if the
    estate is small, if another program has modified or moved it, or if `thorough`. Otherwise each
    is verified before its first use. A writer then migrates the estate to the current format.
    """

    def __init__(
        self,
        path: Path,
        mode: Literal["read", "write", "create"] = "write",
        *,
        thorough: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.path = path
        self.real_path = Path(os.path.realpath(path))
        self.dbs: dict[str, lmdb._Database] = {}
        self.leaf_verifiers: dict[str, LeafVerifier] = {}
        self._witness: witness.Witness | None = None
        self.exit_stack = contextlib.ExitStack()  # Resources to close with the store.
        with self.exit_stack as opened, self._translate_open_errors():
            self._open_file(mode)
            if mode == "create":
                self._open_tables(create=True)
                self.identity = identity.create_identity(self.fd, inherited=False)
                self.write(identity.IDENTITY.put, identity.IDENTITY_KEY, self.identity)
            else:
                self._verify_file(mode == "read", thorough, progress)
                self._open_tables(create=mode == "write")
                if mode == "write":
                    self._initialize_writer()
                    opened.callback(self._record_clean_close)
            self.exit_stack = opened.pop_all()

    @property
    def is_copy(self) -> bool:
        """True from a copy's first opening until `copies.clear_copy_flags` has been committed."""
        with self.read() as txn:
            stored = identity.IDENTITY.require(txn, identity.IDENTITY_KEY)
        return stored.inherited or stored.lineage != self.identity.lineage

    def read_genesis(self) -> meta.Genesis:
        with self.read() as txn:
            return meta.GENESIS.require(txn, meta.GENESIS_KEY)

    def read(self) -> Txn:
        """Begin a read transaction, for a short `with` block that contains no `await`."""
        return Txn(self.env.begin(), self.dbs, "", None, self.leaf_verifiers)

    def write[**P, R](
        self, ceremony: Callable[Concatenate[Txn, P], R], *a: P.args, **kw: P.kwargs
    ) -> R:
        """Run and sync one ceremony on this thread, for programs with no committer."""
        try:
            with self.env.begin(write=True) as raw:
                result = ceremony(
                    Txn(raw, self.dbs, format_timestamp(), None, self.leaf_verifiers), *a, **kw
                )
        except lmdb.Error as error:
            raise translate_write_error(error) from None
        self.advance_witness()
        return result

    def advance_witness(self) -> None:
        """Call after each commit, before anything acts on it."""
        if self._witness:
            self._witness.record_commit(
                self.identity.earlier_commits + self.env.info()["last_txnid"]
            )

    def write_marker(self, final_stat: os.stat_result | None = None) -> Path:
        return identity.write_marker(
            self.real_path, self.identity, self.env.info()["last_txnid"], final_stat
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.exit_stack.close()

    def _open_file(self, mode: str) -> None:
        if mode != "create":
            require_estate_file(self.path)
        flags = {"read": os.O_RDONLY, "write": os.O_RDWR, "create": os.O_RDWR | os.O_CREAT}[mode]
        self.fd = os.open(self.real_path, flags, 0o600)
        self.exit_stack.callback(os.close, self.fd)
        if mode == "write":
            # The owner file and LMDB's lock file can be deleted while a server has them open.
            _lock_for_writing(self.fd, self.path)
        if mode != "create":
            if os.pread(self.fd, len(SQLITE_MAGIC), 0) == SQLITE_MAGIC:
                raise CorruptEstateError(
                    f"{self.path} is not a santi estate but a SQLite store. It was left untouched. "
                    "If it is the original santi's v39 store, `santi-api bootstrap` imports it."
                )
            read_headers(self.fd)
        _allocate_lock_file(self.real_path)
        self.env = lmdb.open(
            str(self.real_path),
            subdir=False,
            lib_version=0,
            readonly=mode == "read",
            map_size=_get_map_size_bytes(),
            max_dbs=len(TABLES) + 32,
            mode=0o600,
            readahead=False,
        )
        self.exit_stack.callback(self.env.close)
        if mode == "read":
            readers.register_reader(self.fd)

    def _verify_file(self, is_read_only: bool, thorough: bool, progress: Progress | None) -> None:
        """Check the file and set `identity`. LMDB reads no table before it has been checked."""
        with contextlib.ExitStack() as pin:
            pin.enter_context(self.env.begin())
            snapshot = Snapshot(self.fd)
            current = self._check_format(snapshot)
            if is_read_only and not current:
                raise OutdatedFormatError(
                    f"{self.path} is from an older santi. "
                    "Run `santi-api bootstrap` with the server stopped, to bring it up to date.",
                    self.read_genesis(),
                )
            file_state = self._detect_copy(snapshot, is_read_only)
            if file_state != "same" and not is_read_only:
                _log.info("checking all of %s, which was copied, moved or touched", self.path)
            self.leaf_verifiers = _check_tables(
                snapshot, thorough or file_state != "same", progress
            )
            # A server may change the leaves that a reader has yet to check.
            if is_read_only and self.leaf_verifiers:
                self.exit_stack.push(pin.pop_all())

    def _check_format(self, snapshot: Snapshot) -> bool:
        """Reject an unsupported format, and return whether the format and tables are current."""
        self._verify_and_open_table(snapshot, meta.GENESIS.name)
        with self.read() as txn:
            stored_format = formats.read_format(txn)
        if stored_format is None or (
            stored_format < meta.FORMAT and stored_format not in formats.MIGRATIONS
        ):
            raise CorruptFileError("is not a santi estate")
        if stored_format > meta.FORMAT:
            raise CorruptEstateError(
                f"{self.path} has estate format {stored_format}, and this santi reads format "
                f"{meta.FORMAT}. It was left untouched. Upgrade santi."
            )
        # A table with a corrupt name must not be treated as missing and created again.
        if unknown := sorted(snapshot.tables.keys() - TABLES.keys()):
            raise CorruptEstateError(
                f"{self.path} has a table that this santi does not know, {unknown[0]!r}. It was "
                "left untouched. Upgrade santi or, if no newer one wrote it, restore a backup."
            )
        return stored_format == meta.FORMAT and len(snapshot.tables) == len(TABLES)

    def _detect_copy(self, snapshot: Snapshot, is_read_only: bool) -> str:
        self._verify_and_open_table(snapshot, identity.IDENTITY.name)
        with self.read() as txn:
            self.identity = identity.IDENTITY.require(txn, identity.IDENTITY_KEY)
        # Both are read before `txnid`, since a running server may advance them at any moment.
        markers = identity.list_markers(self.real_path)
        name = witness.build_name(self.read_genesis().id, self.identity.lineage)
        witness_state = witness.read_state(
            name, os.fstat(self.fd).st_uid, probe_lock=not is_read_only
        )
        txnid = self.env.info()["last_txnid"]
        file_state = identity.detect_copy(self.fd, self.identity, markers, witness_state, txnid)
        if file_state == "copy":
            self.identity = identity.create_identity(self.fd, inherited=True)
        elif not witness_state.is_from_this_boot:
            self.identity.host_crashed |= not identity.was_closed_cleanly(
                self.identity, markers, txnid
            )
        return file_state

    def _verify_and_open_table(self, snapshot: Snapshot, name: str) -> None:
        if name not in snapshot.tables:
            raise CorruptFileError("is damaged, or is not a santi estate")
        snapshot.verify_table(name)
        self.dbs[name] = self.env.open_db(name.encode(), create=False)

    def _open_tables(self, *, create: bool) -> None:
        """A writer opens them in one transaction, which writes nothing unless one is new."""
        with self.env.begin(write=True) if create else contextlib.nullcontext() as raw:
            for name in TABLES:
                self.dbs[name] = self.env.open_db(name.encode(), raw, create=create)

    def _initialize_writer(self) -> None:
        self.env.reader_check()
        with self.read() as txn:
            stored = identity.IDENTITY.require(txn, identity.IDENTITY_KEY)
        # The identity must be committed before the markers and the witness are replaced.
        if stored != self.identity:
            self.write(identity.IDENTITY.put, identity.IDENTITY_KEY, self.identity)
        name = witness.build_name(self.read_genesis().id, self.identity.lineage)
        commit_number = self.identity.earlier_commits + self.env.info()["last_txnid"]
        self._witness = self.exit_stack.enter_context(witness.Witness(name, commit_number))
        identity.delete_markers(self.real_path)
        self.write_marker()
        while self.write(formats.migrate_one_format):
            pass

    def _record_clean_close(self) -> None:
        with contextlib.suppress(OSError, CorruptFileError):
            try:
                self.env.begin().abort()
            except lmdb.PanicError:
                invalidate_older_header(self.fd)
            # The marker records the file's timestamps, so they must reach the disk first.
            os.fsync(self.fd)
            self.write_marker(os.fstat(self.fd))

    @contextlib.contextmanager
    def _translate_open_errors(self) -> Iterator[None]:
        try:
            yield
        except CorruptFileError as unsound:
            raise CorruptEstateError(f"{self.path} {unsound}. {_RESTORE_REMEDY}") from None
        except _CORRUPTION_ERRORS as error:
            raise CorruptEstateError(
                f"{self.path} is damaged ({error}). {_RESTORE_REMEDY}"
            ) from None
        except (OSError, lmdb.Error) as error:
            raise UnavailableError(
                f"{self.path} cannot be opened ({error}). "
                "Check its owner, its permissions and the free space on its disk."
            ) from None


def require_estate_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise NotFoundError(
            f"{path} is a link to {path.readlink()}, where there is no estate. "
            "Mount its disk, or correct or remove the link."
        )
    if not path.exists():
        raise NotFoundError(f"There is no estate at {path}. Run `santi-api bootstrap` first.")
    if not path.is_file():
        raise CorruptEstateError(
            f"{path} is not a file. Point SANTI_PATHS_DATABASE at the estate's file."
        )


def translate_write_error(error: lmdb.Error) -> SantiError:
    if isinstance(error, _CORRUPTION_ERRORS):
        return CorruptEstateError(
            f"The estate is damaged ({error}), so nothing was stored. {CORRUPTION_REMEDY}"
        )
    if isinstance(error, lmdb.BadValsizeError):
        # Not `UnavailableError`, which is retried indefinitely.
        return InvalidError(
            "A name or an id is empty or too long, so nothing was stored. Correct it."
        )
    remedy = _REMEDIES.get(type(error), "Free some disk space and try again.")
    return UnavailableError(
        f"The estate cannot be written ({error}), so nothing was stored. {remedy}"
    )


def _check_tables(
    snapshot: Snapshot, verify_all: bool, progress: Progress | None
) -> dict[str, LeafVerifier]:
    """Verify the tables. Return a leaf verifier for each whose leaves remain unverified."""
    trees = dict(snapshot.unchecked)
    costs = {
        name: tree.entries + 4 * (tree.leaf_pages + tree.overflow_pages)
        for name, tree in trees.items()
    }
    total = sum(tree.entries for tree in trees.values())
    advance = progress("Checking pages", total) if progress and verify_all else None
    record_budget, leaf_verifiers = _EAGER_VERIFY_RECORDS, {}
    for name in sorted(costs, key=costs.__getitem__):
        record_budget -= costs[name]
        if verify_all or record_budget >= 0 or not trees[name].entries:
            snapshot.verify_table(name, advance)
        else:
            leaf_verifiers[name] = snapshot.verify_branches(name)
    return leaf_verifiers


def _allocate_lock_file(database: Path) -> None:
    """Preallocate the lock file: LMDB maps it sparse, which causes SIGBUS on a full disk."""
    path = database.with_name(f"{database.name}-lock")
    # Closing it would drop this process's locks on it, so one that is in use is never opened.
    if path.exists() and path.stat().st_blocks:
        return
    if os.statvfs(path.parent).f_flag & os.ST_RDONLY:
        return
    fd = open_companion_file(database, path)
    try:
        os.posix_fallocate(fd, 0, _LOCK_FILE_BYTES)
    finally:
        os.close(fd)


def _get_map_size_bytes() -> int:
    """Return 1 TiB, as the map is sparse, or a third of RLIMIT_AS, as a backup has two maps."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        1 << 40
        if limit_bytes == resource.RLIM_INFINITY
        else min(1 << 40, limit_bytes // 3 >> 20 << 20)
    )
