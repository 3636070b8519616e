"""Trees of strands: spawning a child, stopping a subtree, and delivering each child's ending.

These functions write a strand's relatives, so callers must reload the records that they hold.
"""

from itertools import groupby

from msgspec import Struct

from santi_estate.ceremonies import open_calls
from santi_estate.ids import Timestamp
from santi_estate.records import (
    assignments,
    effects,
    holds,
    inbox,
    jobs,
    receipts,
    strands,
    timeline,
    turns,
)
from santi_estate.records.assignments import ASSIGNMENTS, SOURCE_PREFIX, Assignment
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.records.turns import StopCause
from santi_estate.storage.table import Txn, join_key
from santi_estate.values import Origin, TextPart

_MAX_REPLY_CHARS = 32_000
_WAS_STOPPED = "was stopped before it finished."
_DESCENDANT_WAS_STOPPED = "\n[It was waiting for a descendant, which was stopped.]"


class TreeStop(Struct):
    stopping_turns: list[turns.Turn]  # Each follows its owner's.
    requested: Timestamp | None  # None if no strand of the tree had work to stop.


class _Ending(Struct):
    child: Strand
    assignment: Assignment
    description: str

    @property
    def text(self) -> str:
        title = f"{self.child.id} ({self.child.name})" if self.child.name else self.child.id
        return f"Agent {title} {self.description}"


def spawn_child(
    txn: Txn,
    origin: Origin,
    task: str,
    *,
    name: str | None,
    soul: str,
    provider: str | None,
    is_background: bool,
    response_schema: str | None = None,
    starts_turn: bool = False,
) -> str:
    """Create a child for `task`, and return its id. Dispatch `origin.effect` in this transaction.

    Without `starts_turn`, the task stays in the child's inbox until the child gets a slot.
    """
    owner = STRANDS.require(txn, origin.strand)
    child = strands.create_strand(txn, soul)
    child.owner = strands.Owner(owner.id, origin.turn, origin.call)
    child.provider, child.lane = provider, owner.lane
    strands.set_name(txn, child, name)
    child.directory = strands.get_directory(txn, owner)
    strands.CHILDREN.put(txn, join_key(owner.id, child.id), None)
    receipt = inbox.enqueue_message(
        txn,
        child,
        (TextPart(task),),
        source=SOURCE_PREFIX + owner.id,
        response_schema=response_schema,
    )
    assignment = assignments.open_assignment(
        txn, child, effect=None if is_background else origin.effect
    )
    if response_schema:
        assignment.output_receipt = receipt.id
        ASSIGNMENTS.put(txn, child.id, assignment)
    if starts_turn:
        turns.start_turn(txn, child, 0, "system")
    return child.id


def begin_wait(txn: Txn, turn_id: str) -> None:
    """Mark the turn as waiting if it still has open calls. The last child's ending clears that."""
    if turns.TURNS.require(txn, turn_id).open_calls:
        turns.set_waiting(txn, turn_id, turns.Waiting("agents"))


def message_child(txn: Txn, child: Strand, text: str, *, interrupt: bool) -> None:
    """Steer a working child, or continue a finished one in the background."""
    assignment = ASSIGNMENTS.get(txn, child.id) or assignments.open_assignment(txn, child)
    assignment.wakes_owner = True
    ASSIGNMENTS.put(txn, child.id, assignment)
    assignments.STOPPED.delete(txn, child.id)
    inbox.enqueue_message(txn, child, (TextPart(text),), source=SOURCE_PREFIX + assignment.owner)
    if interrupt and child.turn:
        request_stop(txn, child.turn, "owner")


def request_stop(txn: Txn, turn_id: str, cause: StopCause) -> None:
    """Stop the turn and the children that its calls wait for. Background children continue."""
    turn = turns.mark_stop_requested(txn, turn_id, cause)
    child_ids = [
        child_id
        for effect in open_calls.list_open_effects(txn, turn)
        if (child_id := assignments.BY_EFFECT.get(txn, effect.id))
    ]
    descendant_ids = [
        each for child in child_ids for each in strands.list_descendant_ids(txn, child)
    ]
    _stop_strands(txn, child_ids + descendant_ids, cause)


def stop_strand(
    txn: Txn, strand_id: str, budget_bytes: int, cause: StopCause, *, cancel_jobs: bool = False
) -> TreeStop:
    """Stop the strand's turn, even one that is still queued to begin, and all its descendants."""
    strand = STRANDS.require(txn, strand_id)
    if strand.turn is None and strand.pending and not strand.paused:
        turns.start_turn(txn, strand, budget_bytes, "system")
    return stop_tree(txn, strand_id, cause, cancel_jobs=cancel_jobs)


def stop_tree(txn: Txn, strand_id: str, cause: StopCause, *, cancel_jobs: bool = False) -> TreeStop:
    """Stop the strand and its descendants.

    The endings are delivered in this transaction, and wake no strand. Neither do those of the
    ancestors that were only waiting for this strand.
    """
    tree_ids = [strand_id, *strands.list_descendant_ids(txn, strand_id)]
    if cancel_jobs:
        jobs.cancel_strand_jobs(txn, set(tree_ids))
    stop = _stop_strands(txn, tree_ids, cause)
    if owner := STRANDS.require(txn, strand_id).owner:
        report_if_finished(txn, owner.strand, follows_stop=True)
    return stop


def stop_turn_tree(txn: Txn, turn_id: str, cause: StopCause) -> list[turns.Turn]:
    """Apply `stop_tree` to the turn's strand, unless the turn has ended or is already stopping."""
    turn = turns.TURNS.require(txn, turn_id)
    if turn.status != "running" or turn.stop_requested:
        return []
    return stop_tree(txn, turn.strand, cause).stopping_turns


def stop_child(txn: Txn, child_id: str) -> None:
    """Stop a child for its owner, which learns of the ending from the result of its own call."""
    if (assignment := ASSIGNMENTS.get(txn, child_id)) and not assignment.effect:
        assignments.close_assignments(txn, {child_id: assignment})
    stop_tree(txn, child_id, "owner")


def report_if_finished(txn: Txn, strand_id: str, *, follows_stop: bool = False) -> None:
    """Deliver a child's ending if it has failed, or if it and its children have no work left.

    With `follows_stop`, the stop of a descendant is the cause, so the ending wakes no strand.
    """
    assignment = ASSIGNMENTS.get(txn, strand_id)
    if assignment is None or (child := STRANDS.require(txn, strand_id)).turn:
        return
    turn = turns.TURNS.require(txn, assignment.last_turn) if assignment.last_turn else None
    is_failed = turn is not None and turn.status == "failed" and not turn.stop_requested
    if turn and turn.error_code == holds.WORK_HELD.code:
        if receipts.list_failed_ids(txn, child.id):
            return  # A drive resumes it.
        is_failed = False
    if is_failed:
        _stop_strands(txn, strands.list_descendant_ids(txn, child.id), "owner")
    elif child.pending or assignments.get_live_counts(txn, child.id).children:
        return
    description = _describe_ending(txn, turn, assignment.output_receipt)
    if description == _WAS_STOPPED:
        follows_stop = True
    elif follows_stop:
        description += _DESCENDANT_WAS_STOPPED
    assignment.wakes_owner &= not follows_stop
    _deliver_endings(txn, [_Ending(child, assignment, description)])
    report_if_finished(txn, assignment.owner, follows_stop=follows_stop)


def _stop_strands(txn: Txn, strand_ids: list[str], cause: StopCause) -> TreeStop:
    """Each of `strand_ids` must follow its owner."""
    stopping_turns, endings = [], []
    for strand_id in txn.iterate_cooperatively(strand_ids):
        strand = STRANDS.require(txn, strand_id)
        if strand.turn:
            stopping_turns.append(turns.mark_stop_requested(txn, strand.turn, cause))
        if strand.pending:
            _withdraw_pending_items(txn, strand)
        if strand.owner is None:
            continue
        for inbox_id in receipts.list_failed_ids(txn, strand_id) if strand.held else ():
            inbox.withdraw_receipt(txn, inbox_id)
        if not assignments.STOPPED.has(txn, strand_id):
            assignments.STOPPED.put(txn, strand_id, None)
        if assignment := ASSIGNMENTS.get(txn, strand_id):
            assignment.wakes_owner = False
            endings.append(_Ending(strand, assignment, _WAS_STOPPED))
    for _, siblings in groupby(
        txn.iterate_cooperatively(endings), lambda each: each.assignment.owner
    ):
        _deliver_endings(txn, list(siblings))
    return TreeStop(stopping_turns, txn.now if stopping_turns or endings else None)


def _withdraw_pending_items(txn: Txn, strand: Strand) -> None:
    """Withdraw all items of a child, and a root's items from agents, so that they start no turn.

    The text of those that the operator did not send is deferred to the strand's next turn.
    """
    for _, item in txn.iterate_cooperatively(list(inbox.INBOX.scan(txn, strand.id))):
        receipt = receipts.RECEIPTS.require(txn, item.receipt)
        message = timeline.MESSAGES.require(txn, receipt.message)
        if strand.owner or (message.source or "").startswith(SOURCE_PREFIX):
            inbox.withdraw_receipt(txn, receipt.id)
            if message.source:
                assignments.defer_message(txn, strand.id, message.source, message.text)


def _describe_ending(txn: Txn, turn: turns.Turn | None, output_receipt: str | None) -> str:
    if turn is None or turn.stop_requested:
        return _WAS_STOPPED
    if turn.status == "failed":
        return f"failed: {turn.error}"
    reply = timeline.MESSAGES.require(txn, turn.reply).text if turn.reply else ""
    if len(reply) > _MAX_REPLY_CHARS:
        reply = f"{reply[:_MAX_REPLY_CHARS]}\n[Truncated at {_MAX_REPLY_CHARS} characters.]"
    if output_receipt and (output := receipts.RECEIPTS.require(txn, output_receipt).output):
        reply = output if turn.output_receipt else f"{output}\nIts reply in a later turn:\n{reply}"
    return f"completed:\n{reply}"


def _deliver_endings(txn: Txn, endings: list[_Ending]) -> None:
    """All of `endings` must have the same owner."""
    assignments.close_assignments(txn, {each.child.id: each.assignment for each in endings})
    if awaited := [each for each in endings if each.assignment.effect]:
        _store_results(txn, awaited)
    for ending in txn.iterate_cooperatively(each for each in endings if not each.assignment.effect):
        assignment, source = ending.assignment, SOURCE_PREFIX + ending.child.id
        if assignment.wakes_owner:
            # The key is unique to this ending, so that it never replaces an earlier one.
            key = f"{source} {ending.child.queued} {assignment.last_turn}"
            inbox.enqueue_notice(txn, assignment.owner, source, ending.text, key)
        else:
            assignments.defer_message(txn, assignment.owner, source, ending.text)


def _store_results(txn: Txn, endings: list[_Ending]) -> None:
    """Close the calls that wait for `endings`, all of which are in their owner's running turn."""
    owner = STRANDS.require(txn, endings[0].assignment.owner)
    turn = turns.TURNS.require(txn, owner.turn or "")
    for ending in txn.iterate_cooperatively(endings):
        effect = effects.EFFECTS.require(txn, ending.assignment.effect or "")
        open_calls.store_call_result(txn, turn, owner, effect, output=ending.text)
    if turn.open_calls:  # The last result sets `updated`, which rewrites two indexes.
        turns.TURNS.put(txn, turn.id, turn)
        strands.save_strand(txn, owner)
        return
    if turn.waiting and not turn.stop_requested:
        turn.waiting, owner.state = None, "running"
        txn.emit(turns.TurnWaiting(turn))
    turns.save_turn(txn, turn, owner)
