"""Souls and their settings."""

import os
from typing import Annotated, Any

import trio
from msgspec import UNSET, Meta, Struct, UnsetType, structs

from santi.config.profiles import require_usable_profile
from santi.files.projects import normalize_directory
from santi.operations.paging import Page, Paging, read_page
from santi.runtime import Runtime
from santi.security.principal import AgentPrincipal, Principal
from santi_estate.errors import ConflictError, InvalidError
from santi_estate.ids import new_id
from santi_estate.records import names, souls
from santi_estate.records.souls import SOULS, SandboxMode, Soul

_Names = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=1024)], ...], Meta(max_length=128)
]


class NewSoul(Struct):
    name: str | None = None
    memory: str | None = None
    sandbox: SandboxMode | UnsetType | None = UNSET
    readable_paths: _Names | UnsetType | None = UNSET
    writable_paths: _Names | UnsetType | None = UNSET
    tools: _Names | UnsetType | None = UNSET


class SoulSettings(Struct):
    """An omitted field is unchanged, and null clears a field."""

    name: str | UnsetType | None = UNSET
    provider: str | UnsetType | None = UNSET
    daily_tokens: Annotated[int, Meta(ge=0, le=2**53)] | UnsetType | None = UNSET
    daily_cost_usd: Annotated[float, Meta(ge=0, le=1e9)] | UnsetType | None = UNSET
    approvals: bool | UnsetType | None = UNSET
    sandbox: SandboxMode | UnsetType | None = UNSET
    readable_paths: _Names | UnsetType | None = UNSET
    writable_paths: _Names | UnsetType | None = UNSET
    tools: _Names | UnsetType | None = UNSET
    directory: str | UnsetType | None = UNSET


class SoulFilterQuery(Paging):
    soul: str = ""


async def create_soul(runtime: Runtime, principal: Principal, params: NewSoul) -> Soul:
    soul_id, changes = new_id("soul"), validate_changes(runtime, params)
    del changes["memory"]
    if params.memory:  # First, so that no soul exists without the memory it was given.
        await trio.to_thread.run_sync(runtime.workspaces.write_soul_memory, soul_id, params.memory)
    try:
        return await runtime.estate.commit(
            lambda txn: souls.configure_soul(txn, souls.create_soul(txn, soul_id).id, changes)
        )
    except ConflictError:
        await trio.to_thread.run_sync(runtime.workspaces.remove_soul, soul_id)
        raise


async def list_souls(runtime: Runtime, principal: Principal, query: Paging) -> Page[list[Soul]]:
    if isinstance(principal, AgentPrincipal):
        return Page([runtime.estate.read_record(SOULS, principal.scope.soul)])
    with runtime.estate.read() as txn:
        return read_page(query, lambda after: SOULS.scan(txn, after=after))


async def get_soul(runtime: Runtime, principal: Principal, soul_id: str) -> Soul:
    return runtime.estate.read_record(SOULS, soul_id)


async def configure_soul(
    runtime: Runtime, principal: Principal, soul_id: str, params: SoulSettings
) -> Soul:
    if params.approvals is None:
        params.approvals = False
    return await runtime.estate.commit(
        souls.configure_soul, soul_id, validate_changes(runtime, params)
    )


def validate_changes(runtime: Runtime, settings: Struct) -> dict[str, Any]:
    """Return the set fields of `settings`. Raise `InvalidError` for an unusable `provider`."""
    changes = {
        name: value for name, value in structs.asdict(settings).items() if value is not UNSET
    }
    if changes.get("name") is not None:
        changes["name"] = names.normalize_name(changes["name"])
    if changes.get("provider") is not None:
        try:
            require_usable_profile(runtime.settings, changes["provider"][:200])
        except InvalidError as error:
            raise InvalidError(error.message, field="provider") from None
    if changes.get("directory") is not None:
        changes["directory"] = normalize_directory(changes["directory"])
    if "sandbox" in changes:
        changes["sandbox"] = changes["sandbox"] or "workspace"
    for field in changes.keys() & {"readable_paths", "writable_paths"}:
        changes[field] = tuple(_resolve_root(field, path) for path in changes[field] or ())
    return changes


def _resolve_root(field: str, path: str) -> str:
    """Return the real path, so that no symlink can redirect the root later."""
    if not (path.startswith("/") and path.isprintable()):
        message = f"`{field}` contains {path[:200]!r}. Give absolute, printable paths."
        raise InvalidError(message, field=field)
    return os.path.realpath(path)
