"""An assignment is a child strand's obligation to report one ending to its owner.

It is opened with the child's work, and deleted in the transaction that delivers the ending.
"""

from collections.abc import Mapping

from msgspec import Struct

from santi_estate.records import strands, timeline
from santi_estate.storage.table import Table, Txn, encode_ordinal, join_key
from santi_estate.values import TextPart

SOURCE_PREFIX = "agent "  # Followed by the sender's strand id, in a message's `source`.


class Assignment(Struct, kw_only=True, gc=False):
    owner: str
    root: str
    effect: str | None = None  # The owner's open call. If None, the ending is a message.
    wakes_owner: bool = True
    last_turn: str | None = None
    output_receipt: str | None = None  # The task's receipt, if it has a response schema.


class LiveCounts(Struct, array_like=True, gc=False):
    """Counts of open assignments. Only a root has a `descendants` count."""

    children: int = 0
    descendants: int = 0


ASSIGNMENTS: Table[Assignment] = Table("assignments", Assignment)  # Key: the child.
BY_EFFECT: Table[str] = Table("assignments_by_effect", str)
LIVE_COUNTS: Table[LiveCounts] = Table("assignment_counts", LiveCounts)
# Children that were stopped, and that their owners have not messaged since.
STOPPED: Table[None] = Table("strands_stopped", None)
# Messages that do not wake a strand, and open its next turn. Value: (source, text).
DEFERRED: Table[tuple[str, str]] = Table("deferred_messages", tuple[str, str])


def open_assignment(
    txn: Txn, child: strands.Strand, *, effect: str | None = None, wakes_owner: bool = True
) -> Assignment:
    ancestors = strands.list_ancestors(txn, child)
    assignment = Assignment(
        owner=ancestors[0].id, root=ancestors[-1].id, effect=effect, wakes_owner=wakes_owner
    )
    ASSIGNMENTS.put(txn, child.id, assignment)
    if effect:
        BY_EFFECT.put(txn, effect, child.id)
    _update_counts(txn, assignment, 1)
    return assignment


def close_assignments(txn: Txn, by_child: Mapping[str, Assignment]) -> None:
    """`by_child` has one or more assignments, all with the same owner."""
    for child_id, assignment in by_child.items():
        ASSIGNMENTS.delete(txn, child_id)
        if assignment.effect:
            BY_EFFECT.delete(txn, assignment.effect)
    _update_counts(txn, assignment, -len(by_child))


def attach_turn(txn: Txn, child: strands.Strand, turn_id: str, *, is_operator: bool) -> None:
    """Record the child's new turn. One that its owner did not request opens an assignment too."""
    assignment = ASSIGNMENTS.get(txn, child.id) or open_assignment(
        txn, child, wakes_owner=not (is_operator or STOPPED.has(txn, child.id))
    )
    assignment.last_turn = turn_id
    ASSIGNMENTS.put(txn, child.id, assignment)


def detach_effect(txn: Txn, effect_id: str) -> str | None:
    """Move the child that `effect_id` waits for to the background, and return its id."""
    if child_id := BY_EFFECT.get(txn, effect_id):
        assignment = ASSIGNMENTS.require(txn, child_id)
        assignment.effect = None
        ASSIGNMENTS.put(txn, child_id, assignment)
        BY_EFFECT.delete(txn, effect_id)
    return child_id


def describe_background_child(child_id: str) -> str:
    return f"Agent {child_id} is working in the background. Its result will arrive as a message."


def get_live_counts(txn: Txn, strand_id: str) -> LiveCounts:
    return LIVE_COUNTS.get(txn, strand_id) or LiveCounts()


def defer_message(txn: Txn, strand_id: str, source: str, text: str) -> None:
    strand = strands.STRANDS.require(txn, strand_id)
    DEFERRED.put(txn, join_key(strand_id, encode_ordinal(strand.deferred)), (source, text))
    strand.deferred += 1
    strands.save_strand(txn, strand)


def append_deferred_messages(txn: Txn, strand: strands.Strand, turn_id: str) -> None:
    """Move the deferred messages to the timeline. The caller saves `strand`."""
    for source, text in txn.iterate_cooperatively(pop_deferred_messages(txn, strand)):
        message = timeline.build_incoming_message(txn, (TextPart(text),), source)
        timeline.append_entry(txn, strand, turn_id, message)


def pop_deferred_messages(txn: Txn, strand: strands.Strand) -> list[tuple[str, str]]:
    rows = list(DEFERRED.scan(txn, strand.id))
    for row_key, _ in rows:
        DEFERRED.delete(txn, join_key(strand.id, row_key))
    strand.deferred = 0
    return [message for _, message in rows]


def _update_counts(txn: Txn, assignment: Assignment, delta: int) -> None:
    for strand_id in {assignment.owner, assignment.root}:
        counts = get_live_counts(txn, strand_id)
        counts.children += delta * (strand_id == assignment.owner)
        counts.descendants += delta * (strand_id == assignment.root)
        if counts.children or counts.descendants:
            LIVE_COUNTS.put(txn, strand_id, counts)
        else:
            LIVE_COUNTS.delete(txn, strand_id)
