"""Where a project's instructions are, and which of them the server may read for a strand."""

import os
from pathlib import Path

from santi.context.prompt_files import PathFilter
from santi.sandbox.policy import SandboxPolicy


def list_project_directories(directory: Path) -> list[str]:
    """Return the directories from the repository's root down to `directory`, or only that one."""
    directories = [str(directory)]
    while not os.path.lexists(f"{directories[-1]}/.git"):
        if directories[-1] == "/":
            return directories[:1]
        directories.append(os.path.dirname(directories[-1]))
    return directories[::-1]


def build_path_filter(policy: SandboxPolicy | None) -> PathFilter:
    """Return a test of whether a real path is outside the paths that `policy` denies."""
    if policy is None:
        return lambda _: True
    denied_paths = {Path(os.path.realpath(path)) for path in policy.denied_paths}
    denied_prefixes = tuple(map(str, policy.denied_prefixes))
    roots = policy.readable_roots | policy.writable_roots

    def is_readable(real_path: str) -> bool:
        for path in (Path(real_path), *Path(real_path).parents):
            if path in denied_paths or path in roots:
                return path not in denied_paths and not real_path.startswith(denied_prefixes)
        return False

    return is_readable
