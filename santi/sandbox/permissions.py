"""What the operator allows a strand's tools to do."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import reduce
from itertools import product
from pathlib import Path

from msgspec import Struct, structs

from santi_estate.records.souls import SOULS, SandboxMode
from santi_estate.records.strands import Strand, get_directory, list_ancestors
from santi_estate.storage.table import Txn


class Permissions(Struct, frozen=True):
    """Paths are real and absolute. If `tools` is None, every tool is allowed."""

    sandbox: SandboxMode = "workspace"
    readable_paths: tuple[str, ...] = ()
    writable_paths: tuple[str, ...] = ()
    tools: tuple[str, ...] | None = None
    project_directory: Path | None = None
    # Pairs (inner, outer): one strand of the lineage lists `inner`, and another only its parent
    # `outer`. The policy omits `inner` if a grant of `outer` would not include it.
    narrowed_paths: frozenset[tuple[str, str]] = frozenset()


def get_permissions(txn: Txn, strand: Strand) -> Permissions:
    """Return the intersection of the strand's own permissions and those of its ancestors."""
    lineage = (strand, *list_ancestors(txn, strand))
    return reduce(_intersect_permissions, (_get_own_permissions(txn, each) for each in lineage))


def _intersect_permissions(child: Permissions, owner: Permissions) -> Permissions:
    if child == owner:
        return child
    tools = owner.tools if child.tools is None else child.tools
    if tools and owner.tools is not None:
        tools = _intersect_sets(tools, owner.tools, _is_pattern_within)
    if owner.sandbox == "off":
        return structs.replace(child, tools=tools)
    limit = owner if child.sandbox == "off" else child
    directory = child.project_directory
    if directory and not (
        owner.project_directory and directory.is_relative_to(owner.project_directory)
    ):
        directory = owner.project_directory
    readable = (
        limit.readable_paths + limit.writable_paths,
        owner.readable_paths + owner.writable_paths,
    )
    writable = (limit.writable_paths, owner.writable_paths)
    return structs.replace(
        limit,
        sandbox="isolated" if owner.sandbox == "isolated" else limit.sandbox,
        readable_paths=_intersect_sets(*readable, _is_path_within),
        writable_paths=_intersect_sets(*writable, _is_path_within),
        tools=tools,
        project_directory=directory,
        narrowed_paths=limit.narrowed_paths.union(
            _iter_narrowed_paths(*readable), _iter_narrowed_paths(*writable)
        ),
    )


def _iter_narrowed_paths(
    first: tuple[str, ...], second: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Pair each path that only one tuple has with its closest parent in the other, if any."""
    for paths, others in ((first, second), (second, first)):
        for inner in set(paths).difference(others):
            if parents := [outer for outer in others if _is_path_within(inner, outer)]:
                yield inner, max(parents, key=len)


def _intersect_sets(
    first: tuple[str, ...], second: tuple[str, ...], is_within: Callable[[str, str], bool]
) -> tuple[str, ...]:
    """Return the members of each tuple that a member of the other covers."""
    pairs = [*product(first, second), *product(second, first)]
    return tuple(sorted({inner for inner, outer in pairs if is_within(inner, outer)}))


def _is_path_within(inner: str, outer: str) -> bool:
    return Path(inner).is_relative_to(outer)


def _is_pattern_within(inner: str, outer: str) -> bool:
    if set(inner).isdisjoint("*?["):
        return fnmatchcase(inner, outer)
    return inner == outer or (outer.endswith("*") and inner.startswith(outer[:-1]))


def _get_own_permissions(txn: Txn, strand: Strand) -> Permissions:
    soul = SOULS.require(txn, strand.soul)
    directory = None if soul.sandbox == "isolated" else get_directory(txn, strand)
    return Permissions(
        soul.sandbox,
        soul.readable_paths,
        soul.writable_paths,
        soul.tools,
        Path(directory) if directory else None,
    )
