"""Strand removal. One ceremony hides the strand, and short batches then delete its records.

Each batch depends only on stored state and preserves referential integrity, so removal resumes
after a crash, and the removals of a strand and its forks may interleave.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from santi_estate.ceremonies import ownership
from santi_estate.errors import ConflictError, Scope
from santi_estate.lifecycle import ReceiptState
from santi_estate.mail import members
from santi_estate.records import (
    assignments,
    compacts,
    completions,
    effects,
    holds,
    incidents,
    jobs,
    prompts,
    receipts,
    schedules,
    souls,
    strands,
    turn_events,
    turns,
    usage,
)
from santi_estate.records.environment import DECLARATIONS
from santi_estate.records.fork_shortcuts import SHORTCUTS
from santi_estate.records.strands import ENDING, FORKS, STRANDS, Strand
from santi_estate.records.timeline import (
    MESSAGES,
    REPLAYS,
    RESULT_IMAGES,
    TABLE_BY_PREFIX,
    TIMELINE,
)
from santi_estate.storage.table import SEPARATOR, Table, Txn, encode_ordinal, join_key

_ROWS_PER_STEP = 50
_RESOLVED_BY = "strand.end"


class StrandEnded(Struct):
    strand: str


def begin_removal(txn: Txn, strand_id: str) -> None:
    """Hide the strand and its descendants from every caller, as of this commit. Idempotent."""
    for each in txn.iterate_cooperatively(reversed(stop_descendants(txn, strand_id))):
        _hide_strand(txn, STRANDS.require(txn, each))


def stop_descendants(txn: Txn, strand_id: str) -> list[str]:
    """Stop an idle strand's descendants and their jobs. Return the tree's ids, owners first."""
    if ENDING.has(txn, strand_id):
        return []
    _require_idle(txn, STRANDS.require(txn, strand_id))
    ownership.stop_tree(txn, strand_id, "operator", cancel_jobs=True)
    return [strand_id, *strands.list_descendant_ids(txn, strand_id)]


def has_running_work(txn: Txn, strand_ids: list[str]) -> bool:
    job_owners = {jobs.JOBS.require(txn, job).origin.strand for job, _ in jobs.ACTIVE.scan(txn)}
    found = filter(None, (STRANDS.get(txn, strand_id) for strand_id in strand_ids))
    return any(strand.turn or strand.id in job_owners for strand in found)


def _hide_strand(txn: Txn, strand: Strand) -> None:
    _require_idle(txn, strand)
    assignments.pop_deferred_messages(txn, strand)
    if strand.owner:
        strands.CHILDREN.delete(txn, join_key(strand.owner.strand, strand.id))
        assignments.STOPPED.delete(txn, strand.id)
    holds.release_hold(txn, strand, _RESOLVED_BY)
    members.delete_strand_state(txn, strand.id)
    for incident in incidents.list_active_incidents(txn, Scope("strand", strand.id)):
        incidents.resolve_incident(
            txn, incidents.Cause(incident.code), incident.scope, _RESOLVED_BY
        )
    prompts.delete_snapshot(txn, strand.id)
    strands.mark_ending(txn, strand)
    txn.emit(StrandEnded(strand.id))


def remove_batch(txn: Txn, strand_id: str) -> bool:
    """Remove a bounded number of rows. Return False if only files and `finish_removal` remain."""
    return sum(1 for _ in islice(_remove_records(txn, strand_id), _ROWS_PER_STEP)) == _ROWS_PER_STEP


def finish_removal(txn: Txn, strand_id: str) -> bool:
    """Replace the strand with its successor fork. Return False if more batches are needed."""
    # A fork that was removed meanwhile may have attached its own successor to this strand.
    if remove_batch(txn, strand_id):
        return False
    strand = ENDING.require(txn, strand_id)
    if successor := _find_successor(txn, strand):
        inherited = min(successor.fork or 0, strand.fork or 0)
        successor.fork = None if strand.parent is None else inherited
        _reparent_fork(txn, successor, strand.parent)
    if strand.parent:
        FORKS.delete(txn, join_key(strand.parent, strand.id))
    SHORTCUTS.delete(txn, strand.id)
    ENDING.delete(txn, strand.id)
    txn.emit(members.StrandRemoved(strand.id, successor.id if successor else None))
    return True


def _require_idle(txn: Txn, strand: Strand) -> None:
    if strand.turn:
        raise ConflictError(
            f"{strand.id} has a turn running. Wait for it, or run `santi strand stop {strand.id}`."
        )
    if strand.pending:
        raise ConflictError(
            f"{strand.id} has {strand.pending} items pending. Drive the strand, or withdraw what "
            f"`santi strand inbox {strand.id}` lists."
        )
    for job_id, _ in jobs.ACTIVE.scan(txn):
        if jobs.BY_STRAND.has(txn, join_key(strand.id, job_id)):
            jobs.require_ended(jobs.JOBS.require(txn, job_id))


def _remove_records(txn: Txn, strand_id: str) -> Iterator[None]:
    """Yield after each small change. A record is deleted after those that reference it."""
    strand = ENDING.require(txn, strand_id)
    while schedules.purge_strand(txn, strand.id, 1) or jobs.purge_strand(txn, strand.id, 1):
        yield
    for _, row_key in _pop_rows(txn, completions.BY_STRAND, strand.id):
        completions.remove_completion(txn, row_key)
        yield
    for _ in _pop_rows(txn, DECLARATIONS, strand.id):
        yield
    for incident_id, _ in _pop_rows(txn, incidents.BY_SCOPE, "strand", strand.id):
        incidents.INCIDENTS.delete(txn, incident_id)
        yield
    while oldest := next(turns.BY_STRAND.scan(txn, strand.id), None):
        yield from _remove_turn(txn, oldest[1])
        turns.BY_STRAND.delete(txn, join_key(strand.id, oldest[0]))
        yield
    for state in (ReceiptState.TURN_FAILED, ReceiptState.WITHDRAWN):
        for inbox_id, _ in _pop_rows(txn, receipts.UNANSWERED, state, strand.id):
            _remove_receipt(txn, receipts.RECEIPTS.require(txn, inbox_id))
            yield
    yield from _choose_successor(txn, strand)
    yield from _transfer_entries_to_fork(txn, strand)


def _remove_turn(txn: Txn, turn_id: str) -> Iterator[None]:
    for effect_id, _ in _pop_rows(txn, effects.BY_TURN, turn_id):
        effects.remove_effect(txn, effect_id)
        for incident_id, _ in _pop_rows(txn, incidents.BY_SCOPE, "effect", effect_id):
            incidents.INCIDENTS.delete(txn, incident_id)
        yield
    for _ in _pop_rows(txn, usage.ROUNDS, turn_id):
        yield
    for row_key, inbox_ids in _pop_rows(txn, turns.TURN_RECEIPTS, turn_id):
        batch, remaining = inbox_ids[:_ROWS_PER_STEP], inbox_ids[_ROWS_PER_STEP:]
        if remaining:
            turns.TURN_RECEIPTS.put(txn, join_key(turn_id, row_key), remaining)
        for receipt in filter(None, [receipts.RECEIPTS.get(txn, inbox_id) for inbox_id in batch]):
            # A retried receipt is deleted with the last turn that lists it.
            if [each.turn for each in receipt.steps if each.turn][-1] == turn_id:
                _remove_receipt(txn, receipt)
        yield from (None for _ in batch)
    if row_key := turn_events.BY_TURN.get(txn, turn_id) or "":
        message = turn_events.EVENTS.require(txn, row_key).message
        # An imported text is on no timeline.
        if message and message != turns.TURNS.require(txn, turn_id).reply:
            MESSAGES.delete(txn, message)
        turn_events.EVENTS.delete(txn, row_key)
        turn_events.BY_TURN.delete(txn, turn_id)
    turns.FAILED.delete(txn, turns.build_failure_key(turns.TURNS.require(txn, turn_id)))
    turns.TURNS.delete(txn, turn_id)


def _remove_receipt(txn: Txn, receipt: receipts.Receipt) -> None:
    receipts.RECEIPTS.delete(txn, receipt.id)
    receipts.UNANSWERED.delete(txn, join_key(receipt.state, receipt.strand, receipt.id))
    if not receipt.seq:
        MESSAGES.delete(txn, receipt.message)
    if receipt.request is None:
        return
    # The namespace of a send's key is the strand id, and an agent's has the sender after a space.
    is_strand_key = receipt.request.partition(SEPARATOR)[0].partition(" ")[0] == receipt.strand
    # A deleted soul retains no key, and finding the key of a stub takes a scan of `REQUESTS`.
    if is_strand_key or souls.DELETING.has(txn, ENDING.require(txn, receipt.strand).soul):
        receipts.REQUESTS.delete(txn, receipt.request)
    else:
        # A downstream or a webhook may send it again, and it must not run again.
        last = receipts.Step(receipt.state, receipt.steps[-1].occurred)
        receipts.STUBS.put(
            txn, receipt.id, receipts.Receipt(receipt.id, receipt.strand, "", [last])
        )


def _choose_successor(txn: Txn, strand: Strand) -> Iterator[None]:
    """Keep the fork with the longest shared prefix, and reparent the other forks under it."""
    while len(pair := _list_forks(txn, strand, 2)) == 2:
        winner = max(pair, key=lambda fork: fork.fork or 0)
        _reparent_fork(txn, pair[pair[0] is winner], winner.id)
        yield


def _transfer_entries_to_fork(txn: Txn, strand: Strand) -> Iterator[None]:
    """Transfer the shared compacts and entries to the successor fork, and delete the rest."""
    successor = _find_successor(txn, strand)
    shared = (successor and successor.fork) or 0
    for compact_id, _ in _pop_rows(txn, compacts.BY_STRAND, strand.id):
        compact = compacts.COMPACTS.require(txn, compact_id)
        if successor and compact.last_seq <= shared:
            compact.strand = successor.id
            compacts.COMPACTS.put(txn, compact.id, compact)
            compacts.BY_STRAND.put(txn, join_key(successor.id, compact.id), None)
        else:
            compacts.COMPACTS.delete(txn, compact.id)
        yield
    for row_key, entry_id in _pop_rows(txn, TIMELINE, strand.id, reverse=True):
        seq = int(row_key, 16)
        if successor and seq <= shared:
            TIMELINE.put(txn, join_key(successor.id, encode_ordinal(seq)), entry_id)
            successor.fork = seq - 1
            strands.get_strand_table(txn, successor.id).put(txn, successor.id, successor)
        else:
            TABLE_BY_PREFIX[entry_id.partition("_")[0]].delete(txn, entry_id)
            REPLAYS.delete(txn, entry_id)
            RESULT_IMAGES.delete(txn, entry_id)
        yield


def _find_successor(txn: Txn, strand: Strand) -> Strand | None:
    return next(iter(_list_forks(txn, strand, 1)), None)


def _list_forks(txn: Txn, strand: Strand, max_count: int) -> list[Strand]:
    return [
        strands.require_related_strand(txn, row_key)
        for row_key, _ in islice(FORKS.scan(txn, strand.id), max_count)
    ]


def _reparent_fork(txn: Txn, fork: Strand, parent: str | None) -> None:
    FORKS.delete(txn, join_key(fork.parent or "", fork.id))
    if parent:
        FORKS.put(txn, join_key(parent, fork.id), None)
    fork.parent = parent
    strands.get_strand_table(txn, fork.id).put(txn, fork.id, fork)


def _pop_rows(
    txn: Txn, table: Table[Any], *key_prefix: str, reverse: bool = False
) -> Iterator[tuple[str, Any]]:
    """Like `table.scan`, but delete each row before yielding it."""
    while row := next(table.scan(txn, *key_prefix, reverse=reverse), None):
        table.delete(txn, join_key(*key_prefix, row[0]))
        yield row
