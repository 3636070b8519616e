"""Deriving the policy of a shell call, a job or an MCP server from settings and permissions."""

import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import santi
from santi.config.settings import Settings
from santi.files.trees import make_directories, validate_id
from santi.files.workspaces import Workspaces
from santi.sandbox.permissions import Permissions
from santi.sandbox.policy import SandboxPolicy, list_system_directories
from santi_estate.integrity.witness import ROOT_VARIABLE
from santi_estate.values import Origin

_CREDENTIAL_STORES = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".oci", ".password-store"),
    *(".netrc", ".git-credentials", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".vault-token"),
    *(".config/gcloud", ".config/gh", ".config/git/credentials", ".config/rclone", ".config/op"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".terraform.d", ".local/share/keyrings"),
    *(".mozilla", ".config/google-chrome", ".config/chromium", ".cache/huggingface/token"),
    *(".claude", ".claude.json", ".codex", ".santi", ".bash_history", ".zsh_history"),
)
_SYSTEM_CREDENTIAL_STORES = (
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private"),
    *(f"/etc/ssh/ssh_host_{kind}_key" for kind in ("rsa", "ecdsa", "ed25519")),
    *("/run/secrets", "/run/credentials"),
)
_SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
_DATABASE_SUFFIXES = ("", "-lock", "-owner", "-address", ".new", ".new-lock", ".quarantine")
_ROOT = frozenset({Path("/")})
_MAX_CACHED_POLICIES = 256


class PolicyBuilder:
    """Roots are resolved once, here, so that no agent can redirect one with a symlink."""

    def __init__(self, settings: Settings) -> None:
        self._home = settings.home.resolve()
        self._runtime_root = settings.paths.runtime_root.resolve()
        self._execution_root = settings.paths.execution_root.resolve()
        self._workspaces = Workspaces(settings.paths)
        self._configured_runtime_root = settings.paths.runtime_root
        self._shared_directories = _resolve_paths(_SHARED_DIRECTORIES)
        self._temporary_directory = Path(os.environ.get("TMPDIR") or "/tmp").resolve()
        self._system_directories = list_system_directories()
        self._private_paths = frozenset(_list_private_paths(settings))
        self._marker_prefixes = frozenset({Path(f"{settings.paths.database.resolve()}-mark-")})
        self._denied_paths = self._private_paths | {
            *(Path.home() / name for name in _CREDENTIAL_STORES),
            *map(Path, _SYSTEM_CREDENTIAL_STORES),
        }
        installation = [*sys.path, sys.prefix, sys.base_prefix, *santi.__path__]
        witness_root = os.path.expanduser(os.environ.get(ROOT_VARIABLE, "").strip())
        self._read_only_paths = frozenset(
            entry
            for path in _resolve_paths(filter(None, [*installation, witness_root]))
            for entry in self._exclude_state_directories(path)
        )
        # The home is denied as a whole, but santi itself may be installed in it.
        self._public_paths = {
            path for path in _resolve_paths(installation) if path.is_relative_to(self._home)
        }
        self.build_policy = lru_cache(_MAX_CACHED_POLICIES)(self._build_policy)

    def deny_private_paths(self, settings: Settings) -> None:
        """Add the private paths of reloaded `settings`. Earlier ones stay denied."""
        self._private_paths |= frozenset(_list_private_paths(settings))
        self._denied_paths |= self._private_paths
        self.build_policy.cache_clear()

    def prepare_variables(self, policy: SandboxPolicy | None, origin: Origin) -> dict[str, str]:
        """Create the writable roots, and return the variables that direct programs to them."""
        if policy is None:
            return {}
        soul, strand = origin.soul, origin.strand
        make_directories(self._get_strand_directory(strand))
        if not policy.has_network:
            private_directory = str(make_directories(self._get_private_directory(strand)))
            return dict.fromkeys(("HOME", *_TEMPORARY_VARIABLES), private_directory)
        make_directories(self._get_soul_directory(soul))
        cache = make_directories(self.get_cache_directory(soul))
        variables = {"XDG_CACHE_HOME": str(cache), "npm_config_cache": f"{cache}/npm"}
        is_writable = self._temporary_directory in policy.writable_roots
        if not is_writable or self._temporary_directory in list_unmodifiable_roots(policy):
            variables |= dict.fromkeys(_TEMPORARY_VARIABLES, str(make_directories(cache / "tmp")))
        return variables

    def get_cache_directory(self, soul: str) -> Path:
        return self._home / "cache" / validate_id(soul, "soul")

    def get_mcp_directory(self, name: str) -> Path:
        """No soul can write here: a server may run code that it finds in its working directory."""
        return self._home / "mcp" / name

    def build_mcp_policy(self, name: str) -> SandboxPolicy:
        workspaces = {self._runtime_root / "souls", self._runtime_root / "strands"}
        own_directories = {self._execution_root, self.get_mcp_directory(name), *workspaces}
        return SandboxPolicy(
            readable_roots=frozenset(self._public_paths),
            writable_roots=_ROOT | self._shared_directories | own_directories,
            denied_paths=self._private_paths,
            denied_prefixes=self._marker_prefixes,
            read_only_paths=self._read_only_paths,
            socket_paths=_ROOT,
        )

    def _build_policy(
        self, permissions: Permissions, soul: str, strand: str
    ) -> SandboxPolicy | None:
        """Return None if `permissions.sandbox` is "off"."""
        if permissions.sandbox == "off":
            return None
        withheld = {
            inner for inner, outer in permissions.narrowed_paths if self._is_excluded(inner, outer)
        }
        readable = set(map(Path, set(permissions.readable_paths) - withheld))
        writable = set(map(Path, set(permissions.writable_paths) - withheld))
        # Listing a credential store itself allows it. Listing one of its parents does not.
        denied = self._denied_paths
        if listed := readable | writable:
            denied = frozenset(path for path in denied if path.resolve() not in listed)
        writable.add(self._get_strand_directory(strand))
        if permissions.sandbox == "isolated":
            readable |= self._system_directories
            writable.add(self._get_private_directory(strand))
        else:
            readable |= _ROOT | self._public_paths
            writable |= self._shared_directories
            writable |= {self._get_soul_directory(soul), self._execution_root}
            writable.add(self.get_cache_directory(soul))
            if permissions.project_directory:
                writable.add(permissions.project_directory)
        return SandboxPolicy(
            readable_roots=frozenset(readable),
            writable_roots=frozenset(writable),
            denied_paths=self._private_paths | denied,
            denied_prefixes=self._marker_prefixes,
            read_only_paths=self._read_only_paths,
            has_network=permissions.sandbox != "isolated",
        )

    def _is_excluded(self, inner: str, outer: str) -> bool:
        """Return whether a grant of `outer` omits `inner`: a denied path is between them."""
        return any(
            Path(inner).is_relative_to(path) and Path(outer) in path.parents
            for path in _resolve_paths(self._denied_paths)
        )

    def _exclude_state_directories(self, path: Path) -> list[Path]:
        """An editable install puts a whole checkout on `sys.path`, and the home may be in it."""
        roots = (self._home, self._runtime_root, self._execution_root)
        if not any(path in root.parents for root in roots):
            return [path]
        return [
            entry
            for entry in path.iterdir()
            if not any(root.is_relative_to(entry) for root in roots)
        ]

    def _get_soul_directory(self, soul: str) -> Path:
        return self._rebase_workspace(self._workspaces.get_soul_directory(soul))

    def _get_strand_directory(self, strand: str) -> Path:
        return self._rebase_workspace(self._workspaces.get_strand_directory(strand))

    def _get_private_directory(self, strand: str) -> Path:
        return self._get_strand_directory(strand).with_name("tmp")

    def _rebase_workspace(self, directory: Path) -> Path:
        return self._runtime_root.joinpath(
            *directory.parts[len(self._configured_runtime_root.parts) :]
        )


def _list_private_paths(settings: Settings) -> Iterator[Path]:
    home, paths = settings.home, settings.paths
    yield paths.runtime_root
    for database in {paths.database, paths.database.resolve()}:
        if not database.is_relative_to(paths.runtime_root):
            yield from (Path(f"{database}{suffix}") for suffix in _DATABASE_SUFFIXES)
    yield Path(os.path.abspath(settings.origin.file))
    if not (dotenv := Path.cwd() / ".env").is_dir():  # A directory is a virtual environment.
        yield dotenv
    is_home_shared = home.resolve() in (Path.home().resolve(), paths.execution_root.resolve())
    if settings.backup:
        directory = settings.backup.directory
        # A redundant path would change the policy, and so restart every MCP server on a reload.
        if is_home_shared or directory.parent != home or directory.is_symlink():
            yield directory
    if is_home_shared:
        yield from (home / name for name in ("search", "tags", "cache", "mcp", ".env"))
    else:
        yield home  # It may also contain backups and logs.


@lru_cache(_MAX_CACHED_POLICIES)
def list_unmodifiable_roots(policy: SandboxPolicy) -> tuple[Path, ...]:
    """The writable roots that contain an exclusion, and so cannot gain or lose direct entries."""
    parents = _list_real_parents(policy.denied_paths | policy.read_only_paths)
    return tuple(sorted(policy.writable_roots & parents))


@lru_cache(_MAX_CACHED_POLICIES)
def _list_real_parents(exclusions: frozenset[Path]) -> frozenset[Path]:
    """Most strands have the same `exclusions`."""
    return frozenset(parent for path in _resolve_paths(exclusions) for parent in path.parents)


def _resolve_paths(paths: Iterable[str | Path]) -> frozenset[Path]:
    return frozenset(Path(path).resolve() for path in paths)
