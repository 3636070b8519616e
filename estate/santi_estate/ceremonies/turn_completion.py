"""Turn completion, failure and stop, and the recovery of interrupted turns at boot.

In each case every call has exactly one result, directly after it.
"""

from typing import Literal

from msgspec import Struct

from santi_estate.ceremonies import open_calls, ownership
from santi_estate.errors import Scope
from santi_estate.lifecycle import EffectState, ReceiptState
from santi_estate.records import (
    assignments,
    effects,
    holds,
    inbox,
    incidents,
    receipts,
    timeline,
    turn_events,
    turns,
)
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.records.turns import RUNNING, TURNS, StopCause, Turn
from santi_estate.storage.table import Txn

MAX_RECOVERIES = 3

PROVIDER_FAILED = incidents.Cause("provider.turn.failed", "unavailable")
RUNTIME_FAILED = incidents.Cause("runtime.turn.failed")
LIMIT_REACHED = incidents.Cause("runtime.turn.limit_reached", "exhausted")
OVER_BUDGET = incidents.Cause("context.budget.exceeded", "exhausted")
OUTPUT_INVALID = incidents.Cause("runtime.turn.output_invalid", "exhausted")
INTERRUPTED_CODE = "runtime.turn.interrupted"
_FAILURES = (PROVIDER_FAILED, RUNTIME_FAILED, LIMIT_REACHED, OVER_BUDGET, OUTPUT_INVALID)

OUTCOME_UNKNOWN = "Interrupted, outcome unknown: it may have run in whole or in part."
NOT_RUN = "Not run: the turn was interrupted before this call started."
_STOPPED = "{} stopped the turn above. Do not take up its work again unless asked to."
_STOP_CAUSE_NAMES: dict[StopCause, str] = {
    "operator": "The operator",
    "zone": "The client application",
    "disconnect": "The client's disconnect",
    "owner": "The owning agent",
}


class TurnFailedError(Exception):
    """Fails a turn. `remedy_step` is what the operator must do before driving the strand."""

    def __init__(self, cause: incidents.Cause, message: str, remedy_step: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.remedy_step = remedy_step


class TurnEnded(Struct):
    turn: Turn
    strand: Strand


def complete_turn(txn: Txn, turn: Turn, strand: Strand) -> None:
    open_calls.flush_notices(txn, turn, strand)
    _clear_failures(txn, strand.id, turn.id)
    if turn.reply:
        turn_events.publish_event(txn, strand, turn.id, turn.reply)
    _end_turn(txn, turn, strand, "complete")


def withdraw_and_resolve(txn: Txn, inbox_id: str) -> receipts.Receipt:
    """Withdraw a receipt. If it is the strand's last failed one, resolve the failure incidents."""
    failed = receipts.RECEIPTS.require(txn, inbox_id).state is ReceiptState.TURN_FAILED
    receipt = inbox.withdraw_receipt(txn, inbox_id)
    if failed:
        _clear_failures_if_nothing_to_retry(txn, receipt.strand, inbox_id)
    ownership.report_if_finished(txn, receipt.strand)
    return receipt


def abort_turn(
    txn: Txn,
    turn_id: str,
    failure: TurnFailedError | None,
    partial_text: str = "",
    last_model: turns.TurnModel | None = None,
) -> None:
    """End an incomplete turn: as stopped if a stop was requested, otherwise with `failure`."""
    turn = TURNS.require(txn, turn_id)
    if turn.status != "running":
        return
    strand = STRANDS.require(txn, turn.strand)
    for effect in open_calls.list_open_effects(txn, turn):
        _interrupt_call(txn, turn, strand, effect)
    if partial_text.strip():
        aborted = timeline.build_soul_message(txn, strand.soul, partial_text, "aborted")
        timeline.append_entry(txn, strand, turn.id, aborted)
    if turn.stop_requested:
        cause_name = _STOP_CAUSE_NAMES[turn.stop_cause or "operator"]
        timeline.append_notice(txn, strand, turn.id, _STOPPED.format(cause_name))
        turn.error, turn.error_code = f"{cause_name} stopped this turn.", INTERRUPTED_CODE
        _clear_failures_if_nothing_to_retry(txn, strand.id, turn.id)
        _end_turn(txn, turn, strand, "stop")
        return
    assert failure is not None
    incident = _report_failure(txn, turn, failure)
    turn.error = str(failure)[: incidents.MAX_MESSAGE_CHARS]
    turn.error_code, turn.incident = incident.code, incident.id
    if last_model:
        turn.last_model = last_model
    _end_turn(txn, turn, strand, "fail")
    turns.index_if_failed(txn, turn)


def recover_turn(txn: Txn, turn_id: str) -> Turn | None:
    """At boot, return a turn that was left running if it is safe to resume. Otherwise end it."""
    turn = TURNS.require(txn, turn_id)
    # A call that waits for a child stays open, because the child's ending stores its result.
    unanswered = [
        effect
        for effect in open_calls.list_open_effects(txn, turn)
        if not assignments.BY_EFFECT.has(txn, effect.id)
    ]
    if turn.open_calls and not unanswered:
        turn.waiting = turns.Waiting("agents")
    if unanswered and unanswered[0].approval == "pending":  # `waiting` may not be stored yet.
        turn.waiting = turns.Waiting("approval")
    failure = _find_resume_failure(turn, unanswered)
    if failure or turn.stop_requested:
        abort_turn(txn, turn_id, failure)
        return None
    strand = STRANDS.require(txn, turn.strand)
    for effect in unanswered:
        if effect.approval is None:  # A call under review stays open.
            _interrupt_call(txn, turn, strand, effect)
    # A waiting turn cannot have caused the crash, so this recovery is not counted.
    if not turn.waiting:
        turn.recoveries += 1
    turn.waiting, strand.state = None, "running"
    for inbox_id in txn.iterate_cooperatively(turns.list_receipt_ids(txn, turn.id)):
        receipts.advance_receipt(txn, inbox_id, "recover", turn.id)
        receipts.advance_receipt(txn, inbox_id, "drive", turn.id)
    turns.save_turn(txn, turn, strand)
    txn.emit(turns.TurnStarted(turn, strand))
    return turn


def _report_failure(txn: Txn, turn: Turn, failure: TurnFailedError) -> incidents.Incident:
    # All held strands share one incident.
    if failure.cause is holds.WORK_HELD:
        return holds.get_hold_incident(txn)
    drive = f"santi strand drive {turn.strand}"
    remedy = (
        failure.remedy_step + incidents.REMEDY_SEPARATOR + drive if failure.remedy_step else drive
    )
    scope = Scope("strand", turn.strand)
    return incidents.report_incident(txn, failure.cause, scope, str(failure), remedy, turn=turn.id)


def _clear_failures(txn: Txn, strand_id: str, resolved_by: str) -> None:
    scope = Scope("strand", strand_id)
    if next(incidents.ACTIVE.scan(txn, scope.kind, scope.id), None):
        for cause in _FAILURES:
            incidents.resolve_incident(txn, cause, scope, resolved_by)


def _clear_failures_if_nothing_to_retry(txn: Txn, strand_id: str, resolved_by: str) -> None:
    """Without a failed receipt, the incidents' remedy (`strand drive`) would do nothing."""
    if not next(receipts.UNANSWERED.scan(txn, ReceiptState.TURN_FAILED, strand_id), None):
        _clear_failures(txn, strand_id, resolved_by)


def _find_resume_failure(turn: Turn, unanswered: list[effects.Effect]) -> TurnFailedError | None:
    for effect in unanswered:
        if effect.state is EffectState.DISPATCHING:
            return TurnFailedError(
                RUNTIME_FAILED,
                f"The server went down while {effect.id} was running, so its outcome is unknown.",
                f"santi effect resolve {effect.id} --outcome applied|not-applied --evidence TEXT",
            )
    if turn.recoveries >= MAX_RECOVERIES and not turn.waiting:
        return TurnFailedError(
            RUNTIME_FAILED, f"The turn was cut short {MAX_RECOVERIES + 1} times."
        )
    return None


def _interrupt_call(txn: Txn, turn: Turn, strand: Strand, effect: effects.Effect) -> None:
    if child_id := assignments.detach_effect(txn, effect.id):
        output = assignments.describe_background_child(child_id)
        open_calls.store_call_result(txn, turn, strand, effect, output=output)
        return
    started = effect.state is EffectState.DISPATCHING
    open_calls.store_call_result(
        txn, turn, strand, effect, error=OUTCOME_UNKNOWN if started else NOT_RUN
    )


def _end_turn(
    txn: Txn, turn: Turn, strand: Strand, event: Literal["complete", "fail", "stop"]
) -> None:
    turn.status = "completed" if event == "complete" else "failed"
    turn.last_seq, turn.finished, turn.waiting = strand.next - 1, txn.now, None
    strand.turn, strand.state = None, "idle"
    RUNNING.delete(txn, turn.id)
    turns.save_turn(txn, turn, strand)
    # Postponed requests share a stop or a failure, unless another request's size caused it.
    has_follow_up = turn.postponed and (event == "complete" or turn.error_code == OVER_BUDGET.code)
    txn.emit(TurnEnded(turn, strand))
    if event != "complete":
        turn_events.publish_event(txn, strand, turn.id, None)
    postponed_ids = turn.postponed if has_follow_up else []
    txn.hooks.on_turn_end(txn, strand.id, turn.id, event == "complete", postponed_ids)
    settled = (
        turns.list_active_receipt_ids(txn, turn)
        if has_follow_up
        else turns.list_receipt_ids(txn, turn.id)
    )
    for inbox_id in txn.iterate_cooperatively(settled):
        receipts.advance_receipt(txn, inbox_id, event, turn.id, turn.incident)
    if has_follow_up:
        turns.start_turn(txn, strand, 0, "system", postponed_ids, follows=True)
    elif strand.pending:
        txn.emit(inbox.InboxReady(strand.id, strand.lane))
    if strand.owner:
        ownership.report_if_finished(txn, strand.id)
