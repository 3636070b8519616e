"""Building a Landlock ruleset from a policy.

A rule covers a whole subtree and nothing can be subtracted from it. A directory that contains an
exclusion is therefore *split*: each of its other entries gets a rule, and the directory gets none.
It stays listable, but if the exclusion is from write access, no entry can be created, removed or
renamed directly in it. That also protects an excluded path that does not exist yet.
"""

import errno
import os
import stat
import struct
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from santi.sandbox.paths import open_without_symlinks
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.restrictions import call_kernel
from santi.sandbox.support import (
    ABI_DEVICE_IOCTL,
    ABI_SCOPES,
    ABI_TRUNCATE,
    ABI_UNIX_SOCKETS,
    SYS_LANDLOCK_CREATE_RULESET,
)

_SYS_LANDLOCK_ADD_RULE, _RULE_PATH_BENEATH = 445, 1
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK = 1 << 6, 1 << 11
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_ABI_2_RIGHTS = (1 << 14) - 1
_LATER_RIGHTS = {
    ABI_TRUNCATE: _TRUNCATE,
    ABI_DEVICE_IOCTL: _IOCTL_DEV,
    ABI_UNIX_SOCKETS: _RESOLVE_UNIX,
}
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_READ = _EXECUTE | _READ_FILE
_WRITE = _ABI_2_RIGHTS & ~(_READ | _READ_DIR | _MAKE_CHAR | _MAKE_BLOCK) | _TRUNCATE | _IOCTL_DEV
_DEVICE_RIGHTS = _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
# Without any capability, uid 0 can read disks in /dev and configure the kernel in /proc and /sys.
_ALWAYS_DENIED, _ALWAYS_READ_ONLY = {Path("/dev")}, {Path("/proc"), Path("/sys")}
_INACCESSIBLE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOTCONN, errno.ESTALE)
_MAX_SYMLINKS = 40
_MAX_CACHED_LINEAGES = 1024
# Before Linux 6.13, two changes within one timer tick can leave the same ctime.
_CTIME_RESOLUTION_NS = 20_000_000

type _Inode = tuple[int, int]
type _Version = tuple[int, ...] | None
type _Listing = dict[str, int]


class Ruleset:
    """A ruleset descriptor, and the file system state that its rules were derived from.

    `unmodifiable_directories` are inside writable roots, but were split.
    """

    def __init__(self, policy: SandboxPolicy, abi: int) -> None:
        self.unmodifiable_directories: set[Path] = set()
        self._handled_rights = _ABI_2_RIGHTS
        self._handled_rights |= sum(right for level, right in _LATER_RIGHTS.items() if abi >= level)
        self._directory_versions: dict[str, _Version] = {}
        self._listings: dict[str, _Listing | None] = {}
        self._entry_versions: dict[str, _Version] = {}
        self._denied_prefixes = tuple(map(str, policy.denied_prefixes))
        scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if abi >= ABI_SCOPES else 0
        attributes = struct.pack("QQQ", self._handled_rights, 0, scopes)
        self.fd = call_kernel(SYS_LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)
        try:
            self._add_policy(policy)
        except BaseException:
            self.close()
            raise
        # An entry of a split directory cannot be replaced without changing that directory's ctime.
        self._unsplit_paths = [
            path for path in self._entry_versions if os.path.dirname(path) not in self._listings
        ]

    def is_current(self, *, may_list: bool = True) -> bool:
        """False if a split directory's entries differ, or a root or restricted path was replaced.

        A file that was created and removed again, as is common in /tmp, changes nothing. Without
        `may_list`, a split directory with a new ctime is assumed to differ.
        """
        changed_versions = {}
        for path, recorded in self._directory_versions.items():
            version = _get_directory_version(path)
            if version is None or version != recorded:
                listing = _list_directory(path) if may_list else None
                if listing is None or listing != self._listings[path]:
                    return False
                changed_versions[path] = version
        paths = self._entry_versions if changed_versions else self._unsplit_paths
        if any(_get_version(path) != self._entry_versions[path] for path in paths):
            return False
        self._directory_versions |= changed_versions
        return True

    def close(self) -> None:
        os.close(self.fd)

    def _add_policy(self, policy: SandboxPolicy) -> None:
        symlinks: set[str] = set()
        denied = {self._resolve(path, symlinks) for path in policy.denied_paths | _ALWAYS_DENIED}
        read_only = {
            self._resolve(path, symlinks) for path in policy.read_only_paths | _ALWAYS_READ_ONLY
        }
        for root in {*map(str, policy.readable_roots | policy.writable_roots)} - denied:
            self._add_root(root, _READ | _READ_DIR, denied)
        for root in {*map(str, policy.writable_roots)} - denied:
            if read_only.isdisjoint(_list_lineage(root)):
                self._add_root(root, _WRITE, denied | read_only | symlinks)
        for path in policy.socket_paths:
            self._add_root(str(path), _RESOLVE_UNIX, ())
        for name in _DEVICES:
            self._add_entry(f"/dev/{name}", None, _DEVICE_RIGHTS, set())

    def _resolve(self, path: Path, symlinks: set[str]) -> str:
        """Return the real path of `path`, and add each symlink that it traverses to `symlinks`."""
        resolved, remaining, symlink_count = "/", list(reversed(path.parts)), 0
        while remaining:
            entry = _join_normalized(resolved, remaining.pop())
            if entry not in self._entry_versions:
                self._entry_versions[entry] = _get_version(entry)
            version = self._entry_versions[entry]
            if version and version[0] == stat.S_IFLNK and symlink_count < _MAX_SYMLINKS:
                symlinks.add(entry)
                symlink_count += 1
                remaining += reversed(Path(os.readlink(entry)).parts)
            else:
                resolved = "/" + entry.lstrip("/")
        return resolved

    def _add_root(self, root: str, rights: int, exclusions: Iterable[str]) -> None:
        if root not in self._entry_versions:
            self._entry_versions[root] = _get_version(root)
        try:
            root_fd = open_without_symlinks(root)
        except OSError as error:
            if error.errno in _INACCESSIBLE_ERRNOS:
                return
            raise
        try:
            nested = _select_inside(exclusions, root)
            if nested and stat.S_ISDIR(os.fstat(root_fd).st_mode):
                self._add_rule(root_fd, rights & _READ_DIR)
                protected_inodes = self._list_protected_inodes(nested)
                self._split_directory(root, root_fd, rights, nested, protected_inodes)
            else:
                self._add_entry(f"/proc/self/fd/{root_fd}", None, rights, set(), open_flags=0)
        finally:
            os.close(root_fd)

    def _list_protected_inodes(self, exclusions: list[str]) -> set[_Inode]:
        """Rules attach to inodes, so a hard link or bind mount of one of these must get none."""
        paths = {path for exclusion in exclusions for path in _list_lineage(exclusion)}
        return {(each[1], each[2]) for each in map(self._entry_versions.get, paths) if each}

    def _split_directory(
        self, path: str, path_fd: int, rights: int, exclusions: list[str], protected: set[_Inode]
    ) -> None:
        if path not in self._listings:
            self._directory_versions[path] = _get_directory_version(path)
            self._listings[path] = _list_directory(f"/proc/self/fd/{path_fd}")
        if rights == _WRITE:
            self.unmodifiable_directories.add(Path(path))
        prefix = path.rstrip("/") + "/"
        excluded_names = {each.removeprefix(prefix).partition("/")[0] for each in exclusions}
        for name in (self._listings[path] or {}).keys() - excluded_names:
            if not (prefix + name).startswith(self._denied_prefixes):
                self._add_entry(name, path_fd, rights, protected)
        for name in excluded_names:
            child = prefix + name
            if child in exclusions:
                continue
            if (child_fd := _open_path(name, path_fd, os.O_NOFOLLOW | os.O_DIRECTORY)) is None:
                continue
            try:
                nested = _select_inside(exclusions, child)
                self._split_directory(child, child_fd, rights, nested, protected)
            finally:
                os.close(child_fd)

    def _add_entry(
        self,
        name: str,
        directory_fd: int | None,
        rights: int,
        protected: set[_Inode],
        open_flags: int = os.O_NOFOLLOW,
    ) -> None:
        if (entry_fd := _open_path(name, directory_fd, open_flags)) is None:
            return
        try:
            status = os.fstat(entry_fd)
            if not stat.S_ISLNK(status.st_mode) and (status.st_dev, status.st_ino) not in protected:
                is_directory = stat.S_ISDIR(status.st_mode)
                self._add_rule(entry_fd, rights if is_directory else rights & _FILE_RIGHTS)
        except OSError as error:
            # EBADFD: an internal file system, such as a mounted namespace, accepts no rules.
            if error.errno not in (*_INACCESSIBLE_ERRNOS, errno.EBADFD):
                raise
        finally:
            os.close(entry_fd)

    def _add_rule(self, path_fd: int, rights: int) -> None:
        if rights := rights & self._handled_rights:
            rule = struct.pack("=Qi", rights, path_fd)
            call_kernel(_SYS_LANDLOCK_ADD_RULE, self.fd, _RULE_PATH_BENEATH, rule, 0)


def _list_directory(path: str) -> _Listing | None:
    """The inode of each entry except symlinks, which get no rule. None if it is not listable.

    A rule holds a reference to its inode, so that number is not reused while the ruleset exists.
    """
    try:
        with os.scandir(path) as entries:
            return {entry.name: entry.inode() for entry in entries if not entry.is_symlink()}
    except OSError as error:
        if error.errno in _INACCESSIBLE_ERRNOS:
            return None
        raise


def _get_directory_version(path: str) -> _Version:
    """None if the ctime is so recent that a further change could leave it equal."""
    earliest_ns = time.time_ns() - _CTIME_RESOLUTION_NS
    version = _get_version(path, is_split=True)
    return None if version and earliest_ns < version[-1] <= time.time_ns() else version


def _get_version(path: str, *, is_split: bool = False) -> _Version:
    """File type, device and inode; for a split directory or a symlink, also the ctime."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    identity = (stat.S_IFMT(status.st_mode), status.st_dev, status.st_ino)
    return (*identity, status.st_ctime_ns) if is_split or identity[0] == stat.S_IFLNK else identity


def _open_path(name: str, directory_fd: int | None, flags: int) -> int | None:
    try:
        return os.open(name, os.O_PATH | flags, dir_fd=directory_fd)
    except OSError as error:
        if error.errno in _INACCESSIBLE_ERRNOS:
            return None
        raise


@lru_cache(_MAX_CACHED_LINEAGES)
def _join_normalized(directory: str, name: str) -> str:
    return os.path.normpath(os.path.join(directory, name))


def _select_inside(paths: Iterable[str], directory: str) -> list[str]:
    prefix = directory.rstrip("/") + "/"
    return [path for path in paths if path != directory and path.startswith(prefix)]


@lru_cache(_MAX_CACHED_LINEAGES)
def _list_lineage(path: str) -> tuple[str, ...]:
    """Return `path` and its ancestors."""
    return (path,) if path == "/" else (path, *_list_lineage(os.path.dirname(path)))
