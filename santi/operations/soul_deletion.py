"""Deleting a soul, and counting what its deletion would remove."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import trio
from msgspec import Struct

from santi.concurrency.scanning import visit_rows
from santi.runtime import Runtime
from santi.security.principal import Principal
from santi_estate.ceremonies import soul_removal
from santi_estate.records import jobs, schedules, strands
from santi_estate.records.environment import DECLARATIONS
from santi_estate.records.webhooks import WEBHOOKS
from santi_estate.records.zones import ZONES
from santi_estate.storage.table import Txn

_REMOVAL_TIMEOUT_SECONDS = 30


class SoulInventory(Struct):
    soul: str
    name: str | None
    webhooks: list[str]
    downstreams: list[str]
    strand_count: int = 0
    sub_agent_count: int = 0
    entry_count: int = 0
    running_turn_count: int = 0
    pending_message_count: int = 0
    job_count: int = 0
    schedule_count: int = 0
    variable_count: int = 0
    file_count: int = 0
    file_bytes: int = 0


class SoulDeleted(Struct):
    soul: str
    removed: bool


async def delete_soul(runtime: Runtime, principal: Principal, soul_id: str) -> SoulDeleted:
    """Stop the soul's turns and jobs, and remove it permanently with all that it owns."""
    removed = await runtime.soul_remover.delete_soul(soul_id, _REMOVAL_TIMEOUT_SECONDS)
    return SoulDeleted(soul_id, removed)


async def get_soul_inventory(runtime: Runtime, principal: Principal, soul_id: str) -> SoulInventory:
    """Count what deleting the soul would remove. A 409 if it cannot be deleted."""
    with runtime.estate.read() as txn:
        inventory = SoulInventory(
            soul=soul_id,
            name=soul_removal.require_removable(txn, soul_id).name,
            webhooks=[name for name, webhook in WEBHOOKS.scan(txn) if webhook.soul == soul_id],
            downstreams=[key for key, zone in ZONES.scan(txn) if zone.souls == (soul_id,)],
            variable_count=sum(1 for _ in DECLARATIONS.scan(txn, soul_id)),
        )
    soul_by_strand: dict[str, str] = {}

    def count_tree(txn: Txn, _key: str, root: strands.Strand) -> None:
        if root.id in soul_by_strand:
            return
        for strand_id in (root.id, *strands.list_descendant_ids(txn, root.id)):
            if strand_id not in soul_by_strand:
                strand = strands.STRANDS.require(txn, strand_id)
                soul_by_strand[strand_id] = strand.soul
                _count_strand(txn, strand, inventory)

    await visit_rows(
        runtime.estate,
        lambda txn, after: strands.iter_recent_strands(txn, soul_id, after),
        count_tree,
    )
    directories = _iter_directories(runtime, soul_id, soul_by_strand)
    await trio.to_thread.run_sync(_count_files, directories, inventory)
    return inventory


def _count_strand(txn: Txn, strand: strands.Strand, inventory: SoulInventory) -> None:
    inventory.strand_count += strand.owner is None
    inventory.sub_agent_count += strand.owner is not None
    inventory.entry_count += strand.next - 1 - (strand.fork or 0)
    inventory.running_turn_count += strand.turn is not None
    inventory.pending_message_count += strand.pending
    inventory.job_count += sum(1 for _ in jobs.BY_STRAND.scan(txn, strand.id))
    inventory.schedule_count += schedules.COUNTS.get(txn, strand.id) or 0
    inventory.variable_count += sum(1 for _ in DECLARATIONS.scan(txn, strand.id))


def _iter_directories(
    runtime: Runtime, soul_id: str, soul_by_strand: dict[str, str]
) -> Iterable[Path]:
    yield runtime.workspaces.get_soul_directory(soul_id)
    yield runtime.sandbox.policies.get_cache_directory(soul_id)
    for strand_id, strand_soul in soul_by_strand.items():
        yield runtime.workspaces.get_strand_directory(strand_id)
        yield runtime.objects.get_soul_directory(strand_soul) / strand_id


def _count_files(directories: Iterable[Path], inventory: SoulInventory) -> None:
    """Blocking. A symlink counts as one file, as its target is not removed."""
    for directory in directories:
        trio.from_thread.check_cancelled()
        for parent, _, names in () if directory.is_symlink() else directory.walk():
            for name in names:
                with suppress(OSError):  # A running command may have removed it.
                    inventory.file_bytes += os.lstat(parent / name).st_size
                    inventory.file_count += 1
