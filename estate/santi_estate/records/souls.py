"""A soul is one agent's identity: its memory, its settings and the strands that it owns."""

from typing import Any, Literal

from msgspec import Struct, structs

from santi_estate.errors import NotFoundError
from santi_estate.ids import Timestamp, new_id
from santi_estate.records import directories, names
from santi_estate.storage.table import Table, Txn

DEFAULT = "soul_default"

SandboxMode = Literal["workspace", "isolated", "off"]


class Soul(Struct, kw_only=True, gc=False):
    id: str
    name: str | None = None
    provider: str | None = None
    daily_tokens: int | None = None
    daily_cost_usd: float | None = None
    approvals: bool = False
    sandbox: SandboxMode = "workspace"
    readable_paths: tuple[str, ...] = ()
    writable_paths: tuple[str, ...] = ()
    tools: tuple[str, ...] | None = None
    directory: str | None = None  # The default project directory of its strands.
    deleting: bool = False
    created: Timestamp
    updated: Timestamp


class SoulChanged(Struct):
    soul: Soul


SOULS: Table[Soul] = Table("souls", Soul, "soul")
BY_NAME: Table[str] = Table("souls_by_name", str)
DELETING: Table[None] = Table("souls_deleting", None)


def create_soul(txn: Txn, soul_id: str | None = None) -> Soul:
    soul = Soul(id=soul_id or new_id("soul"), created=txn.now, updated=txn.now)
    SOULS.put(txn, soul.id, soul)
    return soul


def require_live_soul(txn: Txn, soul_id: str) -> Soul:
    """Use it before storing anything that the soul would own."""
    if (soul := SOULS.require(txn, soul_id)).deleting:
        raise NotFoundError(f"{soul_id} is being deleted. Use another soul.", field="soul")
    return soul


def configure_soul(txn: Txn, soul_id: str, changes: dict[str, Any]) -> Soul:
    previous = require_live_soul(txn, soul_id)
    soul = structs.replace(previous, **changes, updated=txn.now)
    if soul.name != previous.name:
        if previous.name:
            BY_NAME.delete(txn, previous.name)
        if soul.name:
            if owner_id := BY_NAME.get(txn, soul.name):
                raise names.build_conflict_error(soul.name, owner_id)
            BY_NAME.put(txn, soul.name, soul.id)
    directories.update_index(
        txn, directories.SOULS_BY_DIRECTORY, soul.id, previous.directory, soul.directory
    )
    SOULS.put(txn, soul.id, soul)
    txn.emit(SoulChanged(soul))
    return soul
