"""The child process that takes one scheduled backup, and then deletes the expired ones.

It reads a `BackupSet` as JSON from stdin. It prints nothing on success, and otherwise the error.
"""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path

import msgspec

from santi.files.trees import make_directories, remove_tree
from santi.ops.backup import create_backup
from santi.ops.backup_set import BackupSet
from santi_estate.errors import SantiError
from santi_estate.storage.disk import rename_durably

_NICENESS = 10


def main() -> None:
    # A terminal sends these to the whole process group. The server ends this process itself.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    request = sys.stdin.buffer.read()
    backups = msgspec.json.decode(request, type=BackupSet, dec_hook=lambda _, text: Path(text))
    try:
        with open(backups.paths.sudo, "rb") as lock_file:
            # The child of a killed server may still be using the staging directory.
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            _update_backups(backups)
    except SantiError as error:
        sys.stdout.write(str(error))
    except OSError as error:
        sys.stdout.write(f"{error}. Check backup.directory, its permissions and the free space.")


def _update_backups(backups: BackupSet) -> None:
    staging_directory = backups.staging_directory
    remove_tree(staging_directory)
    make_directories(staging_directory, durable=True)
    try:
        while os.path.lexists(destination := backups.build_path(time.time())):
            time.sleep(0.1)  # Names have a resolution of one second.
        staged_path = staging_directory / destination.name
        create_backup(backups.paths, staged_path, lambda label, total: lambda count: None)
        rename_durably(staged_path, destination)
        _stage_expired_backups(backups, destination)
    finally:
        remove_tree(staging_directory)


def _stage_expired_backups(backups: BackupSet, new_backup: Path) -> None:
    """One that cannot be moved must not retain the others, or the directory would grow."""
    errors = []
    for path in backups.list_expired_backups():
        if path != new_backup:  # It is dated in the future if the clock has stepped back.
            try:
                rename_durably(path, backups.staging_directory / path.name)
            except OSError as error:
                errors.append(f"{path} cannot be deleted: {error.strerror}")
    if errors:
        raise SantiError(f"The new backup is complete, but {errors[0]}. Delete or rename it.")


if __name__ == "__main__":
    main()
