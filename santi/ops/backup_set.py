"""The names of one estate's scheduled backups, in a directory that may hold other files too."""

import hashlib
import os
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from santi.config.settings import Backup, Paths


class BackupSet(Struct, frozen=True):
    paths: Paths
    settings: Backup
    estate_id: str

    @property
    def staging_directory(self) -> Path:
        """Holds a backup while it is written or deleted, so that every listed one is complete."""
        return self.settings.directory / f".partial-{self._owner_digest}"

    def build_path(self, unix_seconds: float) -> Path:
        return self.settings.directory / time.strftime(self._name_format, time.gmtime(unix_seconds))

    def list_backups(self) -> dict[Path, float]:
        """Return the Unix time of each backup. Blocking."""
        backups = {}
        for path in self.settings.directory.iterdir():
            with suppress(ValueError):
                name_format = f"{self._name_format}%z"
                unix_seconds = datetime.strptime(f"{path.name}Z", name_format).timestamp()
                # A server has run on a backup that has an owner file, so it may hold newer data.
                is_unused = not os.path.lexists(path / "db-owner")
                if is_unused and not path.is_symlink() and (path / "db").is_file():
                    backups[path] = unix_seconds
        return backups

    def get_due_time(self) -> float:
        """Return the Unix time of the next backup, which is in the past if there is none yet."""
        try:
            times = [each for each in self.list_backups().values() if each <= time.time()]
        except OSError:
            return 0  # The attempt creates the directory, or reports the error.
        return max(times) + self.settings.interval_seconds if times else 0

    def list_expired_backups(self) -> list[Path]:
        """Return all but the newest `keep`. One dated in the future counts as the oldest."""
        backups, now = self.list_backups(), time.time()
        ordered = sorted(backups, key=lambda path: (backups[path] <= now, backups[path]))
        return ordered[: -self.settings.keep]

    @property
    def _name_format(self) -> str:
        return f"santi-%Y%m%dT%H%M%SZ-{self._owner_digest}"

    @property
    def _owner_digest(self) -> str:
        """The path is included because a copy of an estate has the same id."""
        owner = self.estate_id.encode() + bytes(self.paths.database)
        return hashlib.sha256(owner).hexdigest()[:12]
