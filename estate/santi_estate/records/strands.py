"""A strand is one conversation of a soul: an inbox, a timeline and at most one running turn."""

import hashlib
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, structs

from santi_estate.errors import InvalidError, UnavailableError
from santi_estate.ids import Timestamp, new_id
from santi_estate.records import directories, names
from santi_estate.records.souls import SOULS, require_live_soul
from santi_estate.records.usage import Tokens
from santi_estate.storage.table import SEPARATOR, Table, Txn, join_key

MAX_LABEL_BYTES = 400
_ROOT, _SUBAGENT = "root", "subagent"  # Stored, and in sort order.


class Owner(Struct, frozen=True):
    """The `spawn_agent` call that created a child strand."""

    strand: str
    turn: str
    call: str


class Strand(Struct, kw_only=True):
    id: str
    soul: str
    label: str | None = None
    # The fair-share group for provider slots: a zone, a webhook, or None for the operator.
    lane: str | None = None
    state: Literal["idle", "running", "waiting"] = "idle"
    turn: str | None = None
    # No turn starts on a held strand until it is driven.
    held: bool = False
    paused: bool = False  # No turn starts on a paused strand until it is resumed.
    pending: int = 0
    deferred: int = 0  # Messages that do not wake it, and that its next turn will read.
    queued: int = 0  # The number of items ever enqueued, which gives each its inbox position.
    next: int = 1  # The next timeline position.
    seen: int = 0  # The last position of a complete round, in which every call has its result.
    # The timeline up to position `fork` is the parent's.
    parent: str | None = None
    fork: int | None = None
    compacts: list[str] = []
    provider: str | None = None
    approvals: bool | None = None
    directory: str | None = None  # The project directory. If None, the soul's applies.
    owner: Owner | None = None
    name: str | None = None  # Unique among the strands that have no `owner`.
    title: str | UnsetType | None = UNSET  # Set in lists, and never stored.
    usage: Tokens = Tokens()
    descendant_usage: Tokens = Tokens()  # Of all its descendants, ended ones included.
    created: Timestamp
    updated: Timestamp


class StrandCreated(Struct):
    """Not emitted for a labelled strand, which has a message and so a `TurnStarted` signal."""

    strand: str


STRANDS: Table[Strand] = Table("strands", Strand, "strand")
BY_LABEL: Table[str] = Table("strands_by_label", str)
# Key: (name, `_ROOT` or `_SUBAGENT`, strand id). It keeps former names, for retried sends.
BY_NAME: Table[None] = Table("strands_by_name", None)
NAME_HISTORY: Table[None] = Table("strand_name_history", None)  # Key: (strand id, name).
BY_UPDATE: Table[None] = Table("strands_by_update", None)  # Key: (soul, updated, strand id).
ALL_BY_UPDATE: Table[None] = Table("all_strands_by_update", None)
FORKS: Table[None] = Table("strand_forks", None)
CHILDREN: Table[None] = Table("strand_children", None)  # Key: (owner, child).
# Ended strands, until all their records are deleted or transferred to their forks.
ENDING: Table[Strand] = Table("strands_ending", Strand, "strand")
# Key: a digest of soul and label. Value: the id of the ended strand that had that label.
FORMER_IDS: Table[str] = Table("strands_former_ids", str)
# Key: (soul, strand id). Value: the key in `FORMER_IDS`. A soul's removal finds both through it.
ENDED_LABELS: Table[str] = Table("strands_ended_labels", str)


def create_strand(txn: Txn, soul: str, label: str | None = None, strand_id: str = "") -> Strand:
    require_live_soul(txn, soul)
    strand_id = strand_id or new_id("ss")
    strand = Strand(id=strand_id, soul=soul, label=label, created=txn.now, updated=txn.now)
    if label is not None:
        BY_LABEL.put(txn, join_key(soul, label), strand.id)
    else:
        txn.emit(StrandCreated(strand.id))
    add_to_update_indexes(txn, strand)
    save_strand(txn, strand)
    return strand


def get_or_create_labelled(txn: Txn, soul: str, label: str, lane: str) -> Strand:
    """Return the strand of `soul` with `label`, creating it if needed. The caller saves it."""
    if len(label.encode()) > MAX_LABEL_BYTES:
        raise InvalidError(f"`label` is over {MAX_LABEL_BYTES} bytes. Shorten it.", field="label")
    require_live_soul(txn, soul)
    strand_id = BY_LABEL.get(txn, join_key(soul, label))
    strand = STRANDS.require(txn, strand_id) if strand_id else _create_labelled(txn, soul, label)
    strand.lane = lane
    return strand


def _create_labelled(txn: Txn, soul: str, label: str) -> Strand:
    """Reuse the label's former strand id, since downstreams store that mapping."""
    former_id = FORMER_IDS.get(txn, _hash_label(soul, label)) or ""
    if ENDING.has(txn, former_id):
        raise UnavailableError("This label's strand is being removed. Send it again in a moment.")
    return create_strand(txn, soul, label, former_id)


def _hash_label(soul: str, label: str) -> str:
    return hashlib.sha256(join_key(soul, label).encode()).hexdigest()


def mark_ending(txn: Txn, strand: Strand) -> None:
    """Move `strand` to `ENDING`, where only its forks read it."""
    if strand.label is not None:
        BY_LABEL.delete(txn, join_key(strand.soul, strand.label))
        digest = _hash_label(strand.soul, strand.label)
        FORMER_IDS.put(txn, digest, strand.id)
        ENDED_LABELS.put(txn, join_key(strand.soul, strand.id), digest)
    for name, _ in list(NAME_HISTORY.scan(txn, strand.id)):
        BY_NAME.delete(txn, build_name_key(strand, name))
        NAME_HISTORY.delete(txn, join_key(strand.id, name))
    _remove_from_update_indexes(txn, strand)
    directories.update_index(
        txn, directories.STRANDS_BY_DIRECTORY, strand.id, strand.directory, None
    )
    STRANDS.delete(txn, strand.id)
    ENDING.put(txn, strand.id, strand)


def require_related_strand(txn: Txn, strand_id: str) -> Strand:
    """Return a parent or a fork, from `STRANDS` or `ENDING`."""
    return STRANDS.get(txn, strand_id) or ENDING.require(txn, strand_id)


def get_strand_table(txn: Txn, strand_id: str | None) -> Table[Strand]:
    return ENDING if ENDING.has(txn, strand_id or "") else STRANDS


def configure_strand(txn: Txn, strand_id: str, changes: dict[str, Any]) -> Strand:
    strand = STRANDS.require(txn, strand_id)
    if "name" in changes:
        set_name(txn, strand, changes["name"])
    if "directory" in changes:
        set_directory(txn, strand, changes["directory"])
    strand = structs.replace(strand, **changes)
    touch_strand(txn, strand)
    return strand


def set_name(txn: Txn, strand: Strand, name: str | None) -> None:
    """Rename and index `strand`, whose `owner` must be final. The caller saves it."""
    strand.name = name = name and names.compose_characters(name)
    if name is None or names.find_name_problem(name):  # A model may choose an invalid name.
        return
    for other_id, _ in () if strand.owner else BY_NAME.scan(txn, name, _ROOT):
        if other_id != strand.id and STRANDS.require(txn, other_id).name == name:
            raise names.build_conflict_error(name, other_id)
    BY_NAME.put(txn, build_name_key(strand, name), None)
    NAME_HISTORY.put(txn, join_key(strand.id, name), None)


def build_name_key(strand: Strand, name: str) -> str:
    return join_key(name, _SUBAGENT if strand.owner else _ROOT, strand.id)


def set_directory(txn: Txn, strand: Strand, directory: str | None) -> None:
    """Set and index the `directory` of `strand`, whose `owner` is final. The caller saves it."""
    if strand.owner is None:
        directories.update_index(
            txn, directories.STRANDS_BY_DIRECTORY, strand.id, strand.directory, directory
        )
    strand.directory = directory


def get_directory(txn: Txn, strand: Strand) -> str | None:
    """Return the effective project directory: a real, absolute path that may no longer exist."""
    return strand.directory or SOULS.require(txn, strand.soul).directory


def save_strand(txn: Txn, strand: Strand) -> None:
    STRANDS.put(txn, strand.id, strand)


def touch_strand(txn: Txn, strand: Strand) -> None:
    """Save `strand` with `updated` set to the transaction's time, and reindex it."""
    if strand.updated != txn.now:
        _remove_from_update_indexes(txn, strand)
        strand.updated = txn.now
        add_to_update_indexes(txn, strand)
    save_strand(txn, strand)


def add_to_update_indexes(txn: Txn, strand: Strand) -> None:
    BY_UPDATE.put(txn, join_key(strand.soul, strand.updated, strand.id), None)
    ALL_BY_UPDATE.put(txn, join_key(strand.updated, strand.id), None)


def _remove_from_update_indexes(txn: Txn, strand: Strand) -> None:
    BY_UPDATE.delete(txn, join_key(strand.soul, strand.updated, strand.id))
    ALL_BY_UPDATE.delete(txn, join_key(strand.updated, strand.id))


def iter_recent_strands(txn: Txn, soul_id: str, after: str | None) -> Iterator[tuple[str, Strand]]:
    """Iterate over the strands of `soul_id`, or of all souls if it is empty."""
    index, prefix = (BY_UPDATE, [soul_id]) if soul_id else (ALL_BY_UPDATE, [])
    for row_key, _ in index.scan(txn, *prefix, after=after, reverse=True):
        yield row_key, STRANDS.require(txn, row_key.partition(SEPARATOR)[2])


def iter_children(txn: Txn, owner_id: str, after: str | None) -> Iterator[tuple[str, Strand]]:
    for child_id, _ in CHILDREN.scan(txn, owner_id, after=after):
        yield child_id, STRANDS.require(txn, child_id)


def list_ancestors(txn: Txn, strand: Strand) -> list[Strand]:
    """Return the owner of `strand`, that strand's owner, and so on. The root is last."""
    ancestors = []
    while strand.owner:
        strand = STRANDS.require(txn, strand.owner.strand)
        ancestors.append(strand)
    return ancestors


def list_descendant_ids(txn: Txn, strand_id: str) -> list[str]:
    """Return the ids in breadth-first order, so that each follows its owner's."""
    tree_ids = [strand_id]
    for owner_id in tree_ids:
        tree_ids += [child_id for child_id, _ in CHILDREN.scan(txn, owner_id)]
    return tree_ids[1:]


def iter_by_label(
    txn: Txn, soul_id: str, label_prefix: str, after: str | None
) -> Iterator[tuple[str, Strand]]:
    """Iterate over the soul's strands whose labels begin with `label_prefix`, by label."""
    first = join_key(soul_id, label_prefix)
    exact = BY_LABEL.get(txn, first)
    if exact and first > (after or ""):
        yield first, STRANDS.require(txn, exact)
    for row_key, strand_id in BY_LABEL.scan(txn, after=max(first, after or "")):
        if not row_key.startswith(first):
            break
        yield row_key, STRANDS.require(txn, strand_id)
