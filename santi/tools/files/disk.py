"""Opening and atomically replacing files. Call these through `FileTarget.run_function`."""

import errno
import os
import stat
from contextlib import suppress
from typing import BinaryIO

from santi.files.atomic import get_rename_lock
from santi.processes.umask import get_operator_umask
from santi.sandbox.paths import is_on_procfs, open_without_magic_links
from santi.tools.protocol import ToolError

MAX_EDITABLE_BYTES = 8 * 1024 * 1024
_FILE_TYPES = {
    stat.S_IFDIR: "a directory",
    stat.S_IFIFO: "a FIFO",
    stat.S_IFCHR: "a character device",
    stat.S_IFBLK: "a block device",
    stat.S_IFSOCK: "a socket",
}


def open_regular_file(path: str, *, is_confined: bool, for_writing: bool = False) -> BinaryIO:
    """The type is checked first, because opening a FIFO or a device can block or have effects.

    Landlock lets a thread access its own process through /proc, which a shell cannot. A confined
    call is therefore denied all of procfs, including its links to open files.
    """
    path_fd = open_without_magic_links(path) if is_confined else os.open(path, os.O_PATH)
    try:
        if file_type := _FILE_TYPES.get(stat.S_IFMT(os.fstat(path_fd).st_mode)):
            raise ToolError(f"path is {file_type}, not a regular file. Use the shell.")
        if is_confined and is_on_procfs(path_fd):
            raise ToolError("path is in /proc, which the file tools do not open. Use the shell.")
        flags = os.O_NONBLOCK | (os.O_RDWR if for_writing else os.O_RDONLY)
        return open(os.open(f"/proc/self/fd/{path_fd}", flags), "rb")
    finally:
        os.close(path_fd)


def read_editable_file(path: str, *, is_confined: bool) -> bytes | None:
    """Return None if `path` does not exist. Raises OSError if it is not writable."""
    try:
        file = open_regular_file(path, is_confined=is_confined, for_writing=True)
    except FileNotFoundError:
        return None
    with file:
        size_bytes = os.fstat(file.fileno()).st_size
        if size_bytes > MAX_EDITABLE_BYTES:
            raise ToolError(
                f"The file has {size_bytes} bytes, and the limit is {MAX_EDITABLE_BYTES}. "
                "Use the shell."
            )
        return file.read(size_bytes + 1)


def replace_file(
    path: str, expected: bytes | None, content: bytes, effect_id: str, *, is_confined: bool
) -> str:
    """Durably replace the target of `path`, if its content is still `expected`.

    Return a warning for the result if the rename happened but could not be synced, else "".
    """
    target = os.path.realpath(path)
    directory, name = os.path.split(target)
    temporary_name = _format_temporary_name(effect_id)
    directory_fd = _open_or_create_directory(directory)
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(temporary_name, flags, 0o600, dir_fd=directory_fd), "wb") as file:
            file.write(content)
            file.flush()
            if expected is None:
                os.fchmod(file.fileno(), 0o666 & ~get_operator_umask())
            else:
                with open_regular_file(target, is_confined=is_confined) as original:
                    _copy_metadata(original.fileno(), file.fileno())
            os.fsync(file.fileno())
        with get_rename_lock(target):
            if read_editable_file(target, is_confined=is_confined) != expected:
                raise ToolError("The file changed during this call. Read it again, and retry.")
            os.rename(temporary_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary_name, dir_fd=directory_fd)
        raise
    else:
        try:
            os.fsync(directory_fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL: the file system does not sync directories.
                return f"\nIt may not survive a power loss: fsync failed ({error.strerror})."
        return ""
    finally:
        os.close(directory_fd)


def remove_temporary_file(path: str, effect_id: str) -> None:
    """Remove what an interrupted `replace_file` left."""
    directory = os.path.dirname(os.path.realpath(path))
    with suppress(OSError):
        os.unlink(os.path.join(directory, _format_temporary_name(effect_id)))


def _format_temporary_name(effect_id: str) -> str:
    return f".santi-{effect_id}.tmp"


def _open_or_create_directory(path: str) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY
    missing_names = []
    while not os.path.lexists(path):
        path, name = os.path.split(path)
        missing_names.append(name)
    directory_fd = os.open(path, flags)
    for name in reversed(missing_names):
        parent_fd = directory_fd
        try:
            is_created = False
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent_fd)
                is_created = True
                os.fsync(parent_fd)
            directory_fd = os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent_fd)
        finally:
            os.close(parent_fd)
        if is_created:
            with suppress(OSError):
                inherited_bits = os.fstat(directory_fd).st_mode & stat.S_ISGID
                os.fchmod(directory_fd, inherited_bits | 0o777 & ~get_operator_umask())
    return directory_fd


def _copy_metadata(source_fd: int, target_fd: int) -> None:
    """Copy the mode, and where permitted the owner, the group and extended attributes (ACLs)."""
    status = os.fstat(source_fd)
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(target_fd, *owner)
    with suppress(OSError):
        for name in os.listxattr(source_fd):
            with suppress(OSError):
                os.setxattr(target_fd, name, os.getxattr(source_fd, name))
    os.fchmod(target_fd, stat.S_IMODE(status.st_mode))
