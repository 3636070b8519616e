"""Turning policies into Landlock rulesets and seccomp filters, with a cache."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct

from santi.sandbox.landlock import Ruleset
from santi.sandbox.policy import SandboxPolicy
from santi.sandbox.restrictions import protect_process_memory
from santi.sandbox.seccomp import build_filter
from santi.sandbox.support import (
    ABI_TRUNCATE,
    ABI_UNIX_SOCKETS,
    SandboxUnavailableError,
    detect_support,
    find_accessible_socket,
    list_service_sockets,
)
from santi.sandbox.tags import select_tag_resource

MAX_CACHED_RULESETS = 256


class Confinement(Struct, frozen=True):
    """A ruleset and a filter. Use it in a `with` block, which closes `ruleset_fd`.

    No entry can be created, removed or renamed directly in `unmodifiable_directories`, although
    they are inside writable roots, because they contain a denied or read-only path.
    """

    ruleset_fd: int
    seccomp_filter: bytes
    unmodifiable_directories: frozenset[Path]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.ruleset_fd)


class Sandbox:
    """Thread-safe. Where the sandbox is available, creating one makes the process non-dumpable.

    The parameters are those of `detect_support`.
    """

    def __init__(
        self, max_abi: int | None = None, service_sockets: Sequence[str] | None = None
    ) -> None:
        self._sockets = list_service_sockets() if service_sockets is None else service_sockets
        self.support = detect_support(max_abi, self._sockets)
        self._tag_resource = select_tag_resource()
        self._rulesets: dict[SandboxPolicy, Ruleset] = {}  # Least recently used first.
        self._used_policies: set[SandboxPolicy] = set()
        self._lock = threading.Lock()
        if self.support.is_available:
            protect_process_memory()

    def open_confinement(self, policy: SandboxPolicy) -> Confinement:
        """Blocking. Raises `SandboxUnavailableError`, or OSError(ELOOP) for a symlink in a root."""
        if not self.support.is_available:
            raise SandboxUnavailableError(self.support.unavailable_reason)
        with self._lock:
            return self._build_confinement(policy, self._get_ruleset(policy))

    def open_cached_confinement(self, policy: SandboxPolicy) -> Confinement | None:
        """Return None instead of waiting for another thread, listing a directory or adding rules.

        The event loop calls this, because a thread would compete for the GIL at each `lstat`.
        """
        if not self._lock.acquire(blocking=False):
            return None
        try:
            ruleset = self._rulesets.get(policy)
            if ruleset is None or not ruleset.is_current(may_list=False):
                return None
            self._rulesets[policy] = self._rulesets.pop(policy)
            return self._build_confinement(policy, ruleset)
        finally:
            self._lock.release()

    def close_unused_rulesets(self) -> None:
        """Close those that were not used since the previous call. Does nothing during a build."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            for policy in self._rulesets.keys() - self._used_policies:
                self._rulesets.pop(policy).close()
            self._used_policies.clear()
        finally:
            self._lock.release()

    def close(self) -> None:
        """Close the cached rulesets. Running processes stay confined."""
        with self._lock:
            while self._rulesets:
                self._rulesets.popitem()[1].close()

    def _build_confinement(self, policy: SandboxPolicy, ruleset: Ruleset) -> Confinement:
        seccomp_filter = build_filter(
            has_network=policy.has_network,
            allows_unix_sockets=self.support.abi >= ABI_UNIX_SOCKETS
            or Path("/") in policy.socket_paths
            or (policy.has_network and find_accessible_socket(self._sockets) is None),
            allows_truncate=self.support.abi >= ABI_TRUNCATE,
            tag_resource=self._tag_resource,
        )
        self._used_policies.add(policy)
        directories = frozenset(ruleset.unmodifiable_directories)
        # A duplicate, because another thread may evict the ruleset.
        return Confinement(os.dup(ruleset.fd), seccomp_filter, directories)

    def _get_ruleset(self, policy: SandboxPolicy) -> Ruleset:
        ruleset = self._rulesets.pop(policy, None)
        if ruleset is not None and not ruleset.is_current():
            ruleset.close()
            ruleset = None
        self._rulesets[policy] = ruleset = ruleset or Ruleset(policy, self.support.abi)
        if len(self._rulesets) > MAX_CACHED_RULESETS:
            self._rulesets.pop(next(iter(self._rulesets))).close()
        return ruleset
