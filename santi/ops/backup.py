"""`santi-api backup` and `shrink`, which both write a compact copy of the estate."""

import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import click
from msgspec import Struct

from santi.config.settings import Paths
from santi.files.atomic import write_atomic
from santi.files.trees import make_directories, open_regular, remove_tree
from santi.ops.options import Options, print_json
from santi.ops.progress import show_progress
from santi_estate.errors import ConflictError, CorruptEstateError, InvalidError, UnavailableError
from santi_estate.integrity import custody, deep_check, repack
from santi_estate.integrity.store import Progress, Store
from santi_estate.storage.disk import sync_directory


class BackupResult(Struct):
    backup: str
    database_bytes: int
    files: int


@click.command(epilog="Example: santi-api backup /srv/backups/santi-monday")
@click.argument("destination", metavar="DEST", type=click.Path(path_type=Path))
@click.pass_obj
def backup(options: Options, destination: Path) -> None:
    """Make DEST a compact, verified copy of runtime/. The server may be running."""
    with show_progress() as progress:
        result = create_backup(options.settings.paths, destination, progress)
    print_json(result)


def create_backup(paths: Paths, destination: Path, progress: Progress) -> BackupResult:
    """Make `destination` a synced, verified copy of runtime/. On failure it is left unchanged."""
    destination = Path(os.path.realpath(os.path.expanduser(destination)))
    try:
        _check_destination(paths, destination)
        # An empty directory may be a mount point, which cannot be the target of a rename.
        parent_directory = (
            destination if destination.exists() else make_directories(destination.parent)
        )
        temporary_directory = Path(
            tempfile.mkdtemp(prefix=f"{destination.name}.partial-", dir=parent_directory)
        )
        try:
            file_count = _copy_runtime(paths, temporary_directory, progress)
            _move_to_destination(temporary_directory, destination)
        finally:
            remove_tree(temporary_directory)
    except OSError as error:
        raise UnavailableError(
            f"No backup was made: {error}. Check the permissions and the free space."
        ) from None
    return BackupResult(str(destination), (destination / "db").stat().st_size, file_count)


def _check_destination(paths: Paths, destination: Path) -> None:
    if destination.is_relative_to(paths.runtime_root.resolve()):
        raise InvalidError(f"{destination} is inside runtime/. Specify a directory outside it.")
    if destination.exists() and not (destination.is_dir() and _is_empty(destination)):
        raise ConflictError(
            f"{destination} exists, and is never overwritten. Specify a new directory."
        )


def _is_empty(directory: Path) -> bool:
    return set(os.listdir(directory)) <= {"lost+found"}


def _copy_runtime(paths: Paths, temporary_directory: Path, progress: Progress) -> int:
    """Copy the estate first, so every object that it references exists. Return the file count."""
    database = temporary_directory / "db"
    with Store(paths.database, "read", thorough=True, progress=progress) as source:
        secret = custody.verify_custody(source, paths.sudo)
        repack.copy_estate(source, database, progress)
    with Store(database, "read", thorough=True, progress=progress) as copy:
        if violations := deep_check.find_violations(copy, progress):
            raise CorruptEstateError(
                f"No backup was made, because the estate is damaged: {violations[0]}. "
                "Keep a copy with `cp -a`, and run `santi-api doctor --deep`."
            )
    (temporary_directory / "db-lock").unlink()
    write_atomic(temporary_directory / "sudo", secret.encode())
    _copy_attributes(paths.database.stat(), database)
    _copy_attributes(paths.sudo.stat(), temporary_directory / "sudo")
    return _copy_other_files(paths, temporary_directory, progress)


def _copy_other_files(paths: Paths, temporary_directory: Path, progress: Progress) -> int:
    root = paths.runtime_root.resolve()
    entries = _list_tree(root, _build_exclude_pattern(paths, root))
    advance, file_count = progress("Copying files", len(entries)), 0
    for path, status in entries:
        # A running command may remove anything at any moment.
        with suppress(FileNotFoundError):
            file_count += _copy_entry(path, status, temporary_directory / path.relative_to(root))
        advance(1)
    # Directories last, since one may be read-only.
    for path, status in reversed([(root, root.stat()), *entries]):
        if stat.S_ISDIR(status.st_mode):
            sync_directory(temporary_directory / path.relative_to(root))
            _copy_attributes(status, temporary_directory / path.relative_to(root))
    return file_count


def _build_exclude_pattern(paths: Paths, root: Path) -> re.Pattern[str]:
    """Match the estate and custody, which are already copied, and instance-specific files."""
    link = paths.database.parent.resolve() / paths.database.name
    databases = "|".join(re.escape(str(path)) for path in (root / "db", link, link.resolve()))
    # A runtime/ that is a mount point has a lost+found, which only root can read.
    others = "|".join(re.escape(str(root / name)) for name in (paths.sudo.name, "lost+found"))
    return re.compile(rf"({databases})(-lock|-owner|-address|-mark-.*|\.new|\.new-lock)?|{others}")


def _list_tree(root: Path, exclude_pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
    """List everything below `root`, each directory before its contents."""
    entries, pending = [], [root]
    while pending:
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in pending.pop().iterdir():
                with suppress(FileNotFoundError):
                    if not exclude_pattern.fullmatch(str(path)):
                        entries.append((path, status := path.lstat()))
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(path)
    return entries


def _copy_entry(path: Path, status: os.stat_result, target: Path) -> bool:
    """Copy `path`, and return whether it is a regular file. Sockets and FIFOs are skipped."""
    if stat.S_ISDIR(status.st_mode):
        target.mkdir(0o700)
    elif stat.S_ISLNK(status.st_mode):
        target.symlink_to(os.readlink(path))
    elif stat.S_ISREG(status.st_mode):
        with open_regular(path) as source, open(target, "xb") as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            _copy_attributes(status, target)
            os.fsync(copy.fileno())
        return True
    return False


def _copy_attributes(status: os.stat_result, target: Path) -> None:
    if os.geteuid() == 0:
        os.chown(target, status.st_uid, status.st_gid)
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _move_to_destination(temporary_directory: Path, destination: Path) -> None:
    if temporary_directory.parent == destination:
        _copy_attributes(temporary_directory.stat(), destination)
        for path in sorted(temporary_directory.iterdir(), key=lambda path: path.name == "db"):
            path.rename(destination / path.name)
    else:
        temporary_directory.rename(destination)
    sync_directory(temporary_directory.parent)


class ShrinkResult(Struct):
    database: str
    before_bytes: int
    after_bytes: int


@click.command(epilog="Example: santi-api shrink")
@click.pass_obj
def shrink(options: Options) -> None:
    """Return the estate's free pages to the file system. The server must be stopped."""
    database = options.settings.paths.database
    with show_progress() as progress:
        before_bytes = repack.shrink_estate(database, progress)
    print_json(ShrinkResult(str(database), before_bytes, database.stat().st_size))
