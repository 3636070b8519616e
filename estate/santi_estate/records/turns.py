"""A turn is a strand's work from draining its inbox to the final reply."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from santi_estate.ids import Timestamp, new_id
from santi_estate.records import (
    assignments,
    holds,
    inbox,
    receipts,
    response_schemas,
    retry_notices,
    strands,
    timeline,
)
from santi_estate.records.usage import ROUNDS, Tokens
from santi_estate.storage.table import Table, Txn, encode_ordinal, join_key

type StopCause = Literal["operator", "zone", "disconnect", "owner"]


class Waiting(Struct, frozen=True):
    reason: Literal["rate_limit", "token_cap", "cost_cap", "approval", "agents"]
    until: Timestamp | None = None


class TurnModel(Struct, frozen=True, gc=False):
    provider: Annotated[str, Meta(description="The provider profile's name.")]
    model: Annotated[str, Meta(description="The model's name.")]


class Turn(Struct, kw_only=True):
    id: str
    strand: str
    trigger: Literal["strand_send", "system"]
    first_seq: int = field(name="from")
    last_seq: int | None = field(name="to", default=None)
    status: Literal["running", "completed", "failed"] = "running"
    waiting: Waiting | None = None
    stop_requested: Timestamp | None = None
    recoveries: int = 0
    rounds: int = 0
    open_calls: list[str] = []  # The calls of this round that have no result yet.
    notices: list[str] = []  # Deferred until `open_calls` is empty.
    postponed: list[str] = []  # Receipts that did not fit the context window, for the next turn.
    reply: str | None = None  # The last message that the soul finished.
    usage: Tokens = Tokens()
    error: str | None = None
    error_code: str | None = None
    incident: str | None = None
    created: Timestamp
    updated: Timestamp
    finished: Timestamp | None = None
    output_receipt: (
        Annotated[str, Meta(description="The receipt whose `response_schema` applies.")] | UnsetType
    ) = UNSET
    correction_count: (
        Annotated[int, Meta(description="Invalid answers returned to the model.")] | UnsetType
    ) = UNSET
    stop_cause: (
        Annotated[StopCause, Meta(description="Who requested the stop. By default, the operator.")]
        | UnsetType
    ) = UNSET
    last_model: (
        Annotated[TurnModel, Meta(description="For a failed turn, the model that it last tried.")]
        | UnsetType
    ) = UNSET

    @property
    def is_failure(self) -> bool:
        """A stopped turn also has the `status` "failed", but is not a failure."""
        return self.status == "failed" and not self.stop_requested


class TurnStarted(Struct):
    turn: Turn
    strand: strands.Strand
    follows: bool = False  # It processes the receipts that the previous turn postponed.


class TurnWaiting(Struct):
    """The turn began to wait, or resumed if `turn.waiting` is None."""

    turn: Turn


class StopRequested(Struct):
    turn: str


class TurnStoppedError(Exception):
    """The turn was stopped or has ended, so only its final state may still be stored."""


TURNS: Table[Turn] = Table("turns", Turn, "turn")
RUNNING: Table[None] = Table("turns_running", None)
BY_STRAND: Table[str] = Table("turns_by_strand", str)  # Key: (strand, first position).
FAILED: Table[None] = Table("turns_failed", None)  # Key: (time of failure, turn id).
TURN_RECEIPTS: Table[list[str]] = Table("turn_receipts", list[str], appended=True)


def start_pending_turn(txn: Txn, strand_id: str, budget_bytes: int) -> Turn | None:
    """Start a turn on any pending items, unless the strand is busy, held or paused."""
    strand = strands.STRANDS.get(txn, strand_id)
    if strand is None or strand.turn or strand.held or strand.paused or not strand.pending:
        return None
    return start_turn(txn, strand, budget_bytes, "system")


def drive_strand(txn: Txn, strand_id: str, budget_bytes: int) -> Turn | None:
    """Start a turn explicitly. Only this releases a hold and retries failed receipts."""
    strand = strands.STRANDS.require(txn, strand_id)
    holds.release_hold(txn, strand, "strand.drive")
    retried = receipts.list_failed_ids(txn, strand_id)
    if strand.turn or strand.paused or not (retried or strand.pending):
        return None
    retried = response_schemas.select_retry_group(txn, retried)
    return start_turn(txn, strand, budget_bytes, "system", retried)


def start_turn(
    txn: Txn,
    strand: strands.Strand,
    budget_bytes: int,
    trigger: Literal["strand_send", "system"],
    retried: list[str] | None = None,
    *,
    follows: bool = False,
) -> Turn:
    """Start a turn. `retried` receipts failed or, if `follows`, the previous turn postponed them.

    `strand` must have no unsaved changes, and is stale afterwards.
    """
    assert strand.turn is None
    turn_id = new_id("turn")
    notices = txn.hooks.prepare_turn(txn, strand.id, strand.soul, turn_id)
    strand = strands.STRANDS.require(txn, strand.id)
    turn = Turn(
        id=turn_id,
        strand=strand.id,
        trigger=trigger,
        first_seq=strand.next,
        created=txn.now,
        updated=txn.now,
    )
    strand.turn, strand.state = turn.id, "running"
    RUNNING.put(txn, turn.id, None)
    BY_STRAND.put(txn, join_key(strand.id, encode_ordinal(turn.first_seq)), turn.id)
    txn.emit(TurnStarted(turn, strand, follows))
    if strand.owner:
        assignments.attach_turn(txn, strand, turn.id, is_operator=trigger == "strand_send")
    if strand.deferred:
        assignments.append_deferred_messages(txn, strand, turn.id)
    for text in notices:
        timeline.append_notice(txn, strand, turn.id, text)
    if retried:
        event = "hand on" if follows else "drive"
        retried_receipts = [
            receipts.advance_receipt(txn, each, event, turn.id)
            for each in txn.iterate_cooperatively(retried)
        ]
        if not follows:
            timeline.append_notice(
                txn, strand, turn.id, retry_notices.build_quotes_notice(txn, retried_receipts)
            )
        timeline.append_notice(
            txn,
            strand,
            turn.id,
            retry_notices.build_retry_notice(
                txn, retried_receipts, list_turns_for_receipts(txn, retried_receipts)
            ),
        )
    inbox_ids = retried or inbox.drain_inbox(txn, strand, turn.id, budget_bytes, at_least_one=True)
    if len(inbox_ids) == 1 and (
        schema := receipts.RECEIPTS.require(txn, inbox_ids[0]).response_schema
    ):
        turn.output_receipt = inbox_ids[0]
        timeline.append_notice(txn, strand, turn.id, response_schemas.build_instruction(schema))
    elif retried:
        drained_ids = inbox.drain_inbox(txn, strand, turn.id, budget_bytes, at_least_one=False)
        inbox_ids = retried + drained_ids
    _attach_receipts(txn, turn, strand, inbox_ids, were_postponed=follows)
    return turn


def steer_turn(txn: Txn, turn_id: str, budget_bytes: int) -> None:
    """Add pending inbox items to the turn between rounds, unless it admits no more."""
    turn, strand = require_running_turn(txn, turn_id)
    if turn.postponed or turn.output_receipt:
        return
    if drained_ids := inbox.drain_inbox(txn, strand, turn.id, budget_bytes, at_least_one=False):
        _attach_receipts(txn, turn, strand, drained_ids)


def postpone_receipts(txn: Txn, turn_id: str, inbox_ids: list[str]) -> None:
    """Postpone `inbox_ids`, the turn's newest active receipts, to the next turn."""
    turn, strand = require_running_turn(txn, turn_id)
    turn.postponed = inbox_ids + turn.postponed
    save_turn(txn, turn, strand)


def set_waiting(txn: Txn, turn_id: str, waiting: Waiting | None) -> None:
    """Record why the turn is waiting, or that it has resumed if `waiting` is None."""
    turn, strand = require_running_turn(txn, turn_id)
    turn.waiting = waiting
    strand.state = "waiting" if waiting else "running"
    save_turn(txn, turn, strand)
    txn.emit(TurnWaiting(turn))


def mark_stop_requested(txn: Txn, turn_id: str, cause: StopCause) -> Turn:
    """From this commit on the turn can only end as stopped, even across a crash."""
    turn = TURNS.require(txn, turn_id)
    if turn.status == "running" and not turn.stop_requested:
        turn.stop_requested, turn.stop_cause = txn.now, cause
        TURNS.put(txn, turn.id, turn)
        txn.emit(StopRequested(turn.id))
    return turn


def require_running_turn(txn: Txn, turn_id: str) -> tuple[Turn, strands.Strand]:
    """Return the turn and its strand. Raise `TurnStoppedError` if it was stopped or has ended."""
    turn = TURNS.require(txn, turn_id)
    if turn.stop_requested or turn.status != "running":
        raise TurnStoppedError
    return turn, strands.STRANDS.require(txn, turn.strand)


def save_turn(txn: Txn, turn: Turn, strand: strands.Strand) -> None:
    turn.updated = txn.now
    TURNS.put(txn, turn.id, turn)
    if not turn.open_calls:
        strand.seen = strand.next - 1
    strands.touch_strand(txn, strand)


def build_failure_key(turn: Turn) -> str:
    return join_key(turn.finished or "", turn.id)


def index_if_failed(txn: Txn, turn: Turn) -> None:
    if turn.is_failure:
        FAILED.put(txn, build_failure_key(turn), None)


def find_last_model(txn: Txn, turn: Turn) -> TurnModel | None:
    """Return the model that `turn` failed on, or else that of its last billed request."""
    if turn.last_model is not UNSET:
        return turn.last_model
    row = next(ROUNDS.scan(txn, turn.id, reverse=True), None)
    return None if row is None else TurnModel(row[1].provider, row[1].model)


def list_receipt_ids(txn: Txn, turn_id: str) -> list[str]:
    return [inbox_id for _, batch in TURN_RECEIPTS.scan(txn, turn_id) for inbox_id in batch]


def list_active_receipt_ids(txn: Txn, turn: Turn) -> list[str]:
    """The receipts that this turn's answer will complete."""
    postponed = set(turn.postponed)
    return [inbox_id for inbox_id in list_receipt_ids(txn, turn.id) if inbox_id not in postponed]


def list_turns_for_receipts(txn: Txn, requests: list[receipts.Receipt]) -> list[str]:
    """Return the ids of the turns in which any of `requests` was active, oldest first."""
    joined: dict[str, set[str]] = {}
    for receipt in txn.iterate_cooperatively(requests):
        for step in receipt.steps:
            if step.turn:
                joined.setdefault(step.turn, set()).add(receipt.id)
    found = filter(None, (TURNS.get(txn, turn_id) for turn_id in txn.iterate_cooperatively(joined)))
    in_order = sorted(found, key=lambda turn: turn.first_seq)
    return [turn.id for turn in in_order if joined[turn.id].difference(turn.postponed)]


def list_turns_in_range(txn: Txn, strand_id: str, first_seq: int, last_seq: int) -> list[Turn]:
    """The strand's own turns that wrote any of these positions, in order."""
    found = []
    for seq_key, turn_id in BY_STRAND.scan(
        txn, strand_id, after=encode_ordinal(last_seq + 1), reverse=True
    ):
        found.append(TURNS.require(txn, turn_id))
        if int(seq_key, 16) <= first_seq:
            break
    return found[::-1]


def _attach_receipts(
    txn: Txn,
    turn: Turn,
    strand: strands.Strand,
    inbox_ids: list[str],
    *,
    were_postponed: bool = False,
) -> None:
    TURN_RECEIPTS.put(txn, join_key(turn.id, encode_ordinal(strand.next)), inbox_ids)
    txn.hooks.on_turn_input(txn, strand.id, turn.id, inbox_ids, were_postponed)
    save_turn(txn, turn, strand)
