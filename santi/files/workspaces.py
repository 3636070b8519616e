"""The directories behind `soul://` and `strand://`, and the shell's working directory."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from santi.config.settings import Paths
from santi.files.atomic import write_atomic
from santi.files.projects import require_directory
from santi.files.trees import (
    make_directories,
    open_regular,
    remove_tree,
    resolve_within_root,
    validate_id,
)
from santi_estate.errors import ConflictError, InvalidError
from santi_estate.storage.disk import sync_directory
from santi_estate.values import Origin

MEMORY_FILE = "MEMORY.md"
_CWD_REMEDY = "use soul://PATH, strand://PATH or a relative path, or leave cwd out and use cd"


class WorkingDirectory(NamedTuple):
    path: Path
    was_created: bool  # Never true of a root, whose name cannot have been misspelt.


class Workspaces:
    """A workspace is created on first write, so an idle strand uses no inode."""

    def __init__(self, paths: Paths) -> None:
        self._souls_root = paths.runtime_root / "souls"
        self._strands_root = paths.runtime_root / "strands"
        self._execution_root = paths.execution_root

    def get_soul_directory(self, soul: str) -> Path:
        return Path(self.format_soul_directory(soul))

    def get_strand_directory(self, strand: str) -> Path:
        return Path(self.format_strand_directory(strand))

    def format_soul_directory(self, soul: str) -> str:
        """Return a `str` for the per-round prompt check: a `Path` costs more than its `stat`."""
        return f"{self._souls_root}/{validate_id(soul, 'soul')}/memory"

    def format_strand_directory(self, strand: str) -> str:
        return f"{self._strands_root}/{validate_id(strand, 'strand')}/memory"

    def resolve_cwd(
        self, uri: str | None, origin: Origin, project_directory: Path | None = None
    ) -> WorkingDirectory:
        """Return the directory that `uri` names, creating it if it is missing.

        `project_directory` replaces the execution root, and admits absolute paths inside it.
        """
        scheme, separator, relative = (uri or "").partition("://")
        if not separator and project_directory:
            root, relative = require_directory(str(project_directory)), scheme
            if Path(relative).is_relative_to(root):
                relative = str(Path(relative).relative_to(root))
            elif relative.startswith("/"):
                raise _build_cwd_error(f"is outside the project directory {root}")
        elif not separator:
            root, relative = self._execution_root, scheme
        elif scheme == "soul":
            root = self.get_soul_directory(origin.soul)
        elif scheme == "strand":
            root = self.get_strand_directory(origin.strand)
        else:
            raise _build_cwd_error("has an unknown scheme")
        if len(relative) > 1024:
            raise _build_cwd_error("is over 1024 characters long")
        if relative.startswith(("/", "~")) or ".." in relative.split("/"):
            raise _build_cwd_error("may not be absolute or hold '..'")
        try:
            directory = resolve_within_root(root, root / relative) if relative else root
            if directory is None:
                raise _build_cwd_error("leaves its workspace through a symlink")
            was_created = not directory.is_dir() and bool(Path(relative).parts)
            return WorkingDirectory(make_directories(directory), was_created)
        except OSError as error:
            raise _build_cwd_error(f"cannot be a directory ({error.strerror})") from None
        except ValueError:
            raise _build_cwd_error("contains a character that is invalid in a path") from None

    def write_soul_memory(self, soul: str, text: str) -> None:
        """Replace the soul's MEMORY.md, durably. Blocking."""
        directory = make_directories(self.get_soul_directory(soul), durable=True)
        write_atomic(directory / MEMORY_FILE, text.encode())

    def copy_strand(self, source: str, target: str) -> None:
        """Durably copy the files and symlinks of strand `source` to strand `target`. Blocking."""
        try:
            if self.get_strand_directory(source).is_dir():
                _copy_tree(self.get_strand_directory(source), self.get_strand_directory(target))
        except OSError as error:
            raise ConflictError(
                f"The strand's workspace could not be copied ({error}). Fix that, and fork again."
            ) from None

    def remove_soul(self, soul: str) -> None:
        """Remove the memory of `soul`. Blocking."""
        remove_tree(self.get_soul_directory(soul).parent)

    def remove_strand(self, strand: str) -> None:
        """Remove the workspace of `strand`. Blocking."""
        remove_tree(self.get_strand_directory(strand).parent)


def _build_cwd_error(problem: str) -> InvalidError:
    return InvalidError(f"cwd {problem}: {_CWD_REMEDY}", field="cwd")


def _copy_tree(source: Path, target: Path) -> None:
    """A command may concurrently remove an entry of `source`, or replace it with a symlink."""
    for path, directory_names, file_names, source_fd in os.fwalk(source, onerror=_raise_if_present):
        target_directory = make_directories(target / Path(path).relative_to(source), durable=True)
        names = [*directory_names, *file_names]
        directory_names.clear()
        for name in names:
            with suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=source_fd).st_mode
                if stat.S_ISLNK(mode):
                    os.symlink(os.readlink(name, dir_fd=source_fd), target_directory / name)
                elif stat.S_ISDIR(mode):
                    directory_names.append(name)
                elif stat.S_ISREG(mode):
                    _copy_file(source_fd, target_directory / name)
        sync_directory(target_directory)


def _raise_if_present(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _copy_file(source_directory_fd: int, target: Path) -> None:
    with open_regular(target.name, dir_fd=source_directory_fd) as source_file:
        mode = 0o600 | os.fstat(source_file.fileno()).st_mode & 0o100
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as target_file:
            shutil.copyfileobj(source_file, target_file)
            target_file.flush()
            os.fsync(target_file.fileno())
