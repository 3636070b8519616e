"""What a confined process may access."""

import os
from pathlib import Path

from msgspec import Struct

_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/proc", "/sys")


class SandboxPolicy(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Every path is absolute, covers its subtree, and need not exist.

    Roots and `socket_paths` grant access. They must contain no symlink, because an agent could
    otherwise redirect one: resolve each once, when the operator configures it. `denied_paths` and
    `read_only_paths` may contain symlinks; both the links and their targets are protected.
    """

    readable_roots: frozenset[Path] = frozenset()
    # These are readable too.
    writable_roots: frozenset[Path] = frozenset()
    # Neither readable nor writable, except for a root that is strictly inside one.
    denied_paths: frozenset[Path] = frozenset()
    # Denies the siblings of a denied path whose real paths begin with one of these, even new ones.
    denied_prefixes: frozenset[Path] = frozenset()
    # Never writable, even for a writable root inside one. They grant no read access.
    read_only_paths: frozenset[Path] = frozenset()
    # Unix sockets, created outside the sandbox, that accept connections from it.
    socket_paths: frozenset[Path] = frozenset()
    has_network: bool = True

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            for path in () if name == "has_network" else getattr(self, name):
                if path.root != "/" or ".." in path.parts or "\0" in str(path):
                    raise ValueError(
                        f"{name} contains {str(path)!r}. Use an absolute path without '..' or NUL."
                    )


def list_system_directories() -> frozenset[Path]:
    """The readable roots that the shell and the distribution's programs need."""
    return frozenset(Path(os.path.realpath(path)) for path in _SYSTEM_DIRECTORIES)
