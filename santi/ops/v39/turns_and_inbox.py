"""Imports a strand's turns, effects, receipts and inbox. Running turns are imported as failed."""

from collections import Counter, defaultdict
from sqlite3 import Row

from santi.ops.v39.history import (
    UNDISPATCHED_STATES,
    TimelineImporter,
    decode_content,
    get_message_source,
)
from santi.ops.v39.source import V39Store, convert_timestamp, format_origin
from santi_estate.ceremonies.turn_completion import INTERRUPTED_CODE, RUNTIME_FAILED
from santi_estate.ids import Timestamp
from santi_estate.lifecycle import EffectState, ReceiptState
from santi_estate.records import effects, timeline, turns
from santi_estate.records.inbox import INBOX, InboxItem
from santi_estate.records.receipts import RECEIPTS, UNANSWERED, Receipt, Step
from santi_estate.records.strands import Strand
from santi_estate.storage.table import Txn, encode_ordinal, join_key
from santi_estate.values import TextPart, estimate_parts_bytes

_INTERRUPTED_MESSAGE = "The turn was running when the v39 store was last used."
_MISSING_TEXT_PLACEHOLDER = "(The v39 store did not have the text of this request.)"
_STEP_STATES = {state.value: state for state in ReceiptState} | {"failed": ReceiptState.TURN_FAILED}


def import_turns_and_inbox(
    txn: Txn, v39_store: V39Store, history: TimelineImporter, imported_counts: Counter[str]
) -> Timestamp:
    """Return the latest turn's update time. The caller must save the strand."""
    strand = history.strand
    rows = v39_store.find_rows("turns", "strand_id", strand.id, "base_strand_seq, rowid")
    turns_by_id = {
        row["id"]: _build_turn(txn, v39_store, history, row, imported_counts) for row in rows
    }
    for call, result, effect in history.calls:
        if call.turn in turns_by_id:
            _import_effect(txn, strand, call, result, effect)
            imported_counts["strand_effects"] += effect is not None
    pending = {
        row["id"]: row for row in v39_store.find_rows("strand_inbox", "strand_id", strand.id)
    }
    for row in pending.values():
        _import_pending_item(txn, v39_store, strand, row, imported_counts)
    receipts_by_turn: dict[str, list[Receipt]] = defaultdict(list)
    for row in v39_store.find_rows("inbox_receipts", "strand_id", strand.id):
        if row["id"] not in pending:
            receipt = _import_settled_receipt(
                txn, v39_store, history, turns_by_id, row, imported_counts
            )
            for turn_id in {step.turn for step in receipt.steps if step.turn}:
                receipts_by_turn[turn_id].append(receipt)
    _save_turns(txn, strand, list(turns_by_id.values()), receipts_by_turn)
    return max((turn.updated for turn in turns_by_id.values()), default="")


def _build_turn(
    txn: Txn,
    v39_store: V39Store,
    history: TimelineImporter,
    row: Row,
    imported_counts: Counter[str],
) -> turns.Turn:
    base, end = history.get_last_position(row["base_strand_seq"]), row["end_strand_seq"]
    turn = turns.Turn(
        id=row["id"],
        strand=history.strand.id,
        trigger="strand_send" if row["trigger_type"] == "strand_send" else "system",
        first_seq=base + 1,
        last_seq=None if end is None else history.get_last_position(end),
        status="completed" if row["status"] == "completed" else "failed",
        created=convert_timestamp(row["created_at"]),
        updated=convert_timestamp(row["updated_at"]),
        finished=convert_timestamp(row["finished_at"] or row["updated_at"]),
    )
    imported_counts["turns"] += 1
    stop = v39_store.find_first_row("turn_stops", "turn_id", turn.id)
    imported_counts["turn_stops"] += stop is not None
    if turn.status == "completed":
        written = timeline.iter_entries(
            txn, history.strand, base + 1, turn.last_seq or 0, reverse=True
        )
        messages = (entry for _, entry in written if isinstance(entry, timeline.Message))
        turn.reply = next((m.id for m in messages if m.role == "soul" and m.state == "fixed"), None)
        return turn
    turn.error, turn.error_code = row["error_text"] or _INTERRUPTED_MESSAGE, RUNTIME_FAILED.code
    if stop and stop["cause"] == "operator":
        turn.stop_requested, turn.error_code = (
            convert_timestamp(stop["requested_at"]),
            INTERRUPTED_CODE,
        )
    return turn


def _save_turns(
    txn: Txn,
    strand: Strand,
    ordered_turns: list[turns.Turn],
    receipts_by_turn: dict[str, list[Receipt]],
) -> None:
    assigned_ids: set[str] = set()
    previous_seq = 0
    for number, turn in enumerate(ordered_turns):
        receipts = receipts_by_turn[turn.id]
        # In the estate, a turn starts at the first message that no earlier turn consumed.
        new_seqs = [each.seq for each in receipts if each.seq and each.id not in assigned_ids]
        assigned_ids.update(each.id for each in receipts)
        turn.first_seq = max(min([turn.first_seq, *new_seqs]), previous_seq)
        key_suffix = encode_ordinal(min(turn.first_seq, strand.seen))
        # A v39 turn may have no entries. A suffix keeps its key ordered and unique.
        if turn.first_seq == previous_seq or turn.first_seq > strand.seen:
            key_suffix += f"{number:08x}"
        previous_seq = turn.first_seq
        turns.TURNS.put(txn, turn.id, turn)
        turns.index_if_failed(txn, turn)
        turns.BY_STRAND.put(txn, join_key(strand.id, key_suffix), turn.id)
        if receipts:
            turns.TURN_RECEIPTS.put(
                txn, join_key(turn.id, key_suffix), [each.id for each in receipts]
            )


def _import_effect(
    txn: Txn, strand: Strand, call: timeline.Call, result: timeline.Result, row: Row | None
) -> None:
    """Import the effect of `call`. If it predates effects and `row` is None, use `result`."""
    v39_state = row["state"] if row else "dispatching"
    if v39_state in UNDISPATCHED_STATES:
        state = EffectState.NOT_DISPATCHED
    elif result.error is None and v39_state != "unknown":
        state = EffectState.CONFIRMED
    else:
        state = (
            EffectState.RESOLVED_APPLIED if v39_state == "settled_applied" else EffectState.UNKNOWN
        )
    source = format_origin("strand_effects", row) if row else f"v39:tool_calls:{call.provider_id}"
    dispatched = (
        convert_timestamp(row["dispatched_at"]) if row and row["dispatched_at"] else call.created
    )
    txn.now = convert_timestamp(row["updated_at"]) if row else result.created
    steps = [effects.EffectTransition(EffectState.PREPARED, call.created, None, source)]
    if was_dispatched := state is not EffectState.NOT_DISPATCHED:
        steps.append(effects.EffectTransition(EffectState.DISPATCHING, dispatched, None, source))
    evidence = (row["error_text"] if row else None) or f"The v39 store had it as {v39_state}."
    steps.append(effects.EffectTransition(state, txn.now, evidence if row else None, source))
    effect = effects.Effect(
        id=call.effect,
        strand=strand.id,
        turn=call.turn,
        call=call.id,
        kind=row["effect_type"] if row else call.tool,
        state=state,
        result=result.id,
        error=result.error,
        transitions=steps,
        created=call.created,
        updated=txn.now,
        dispatched=dispatched if was_dispatched else None,
        settled=None if state is EffectState.UNKNOWN else txn.now,
    )
    effects.add_effects(txn, [effect])


def _import_pending_item(
    txn: Txn, v39_store: V39Store, strand: Strand, row: Row, imported_counts: Counter[str]
) -> None:
    txn.now = convert_timestamp(row["created_at"])
    source = (
        None if row["message_kind"] == "text" else get_message_source(strand, row["source_type"])
    )
    message = timeline.build_incoming_message(txn, decode_content(row).parts, source)
    strand.pending += 1
    strand.queued += 1
    steps = [Step(ReceiptState.ACCEPTED, txn.now, None, None, format_origin("strand_inbox", row))]
    timeline.MESSAGES.put(txn, message.id, message)
    RECEIPTS.put(txn, row["id"], Receipt(row["id"], strand.id, message.id, steps, strand.queued))
    item = InboxItem(row["id"], estimate_parts_bytes(message.content.parts))
    INBOX.put(txn, join_key(strand.id, encode_ordinal(strand.queued)), item)
    imported_counts["strand_inbox"] += 1
    imported_counts["inbox_receipts"] += v39_store.get_row("inbox_receipts", row["id"]) is not None
    imported_counts["receipt_transitions"] += bool(
        v39_store.find_first_row("receipt_transitions", "inbox_id", row["id"])
    )


def _import_settled_receipt(
    txn: Txn,
    v39_store: V39Store,
    history: TimelineImporter,
    turns_by_id: dict[str, turns.Turn],
    row: Row,
    imported_counts: Counter[str],
) -> Receipt:
    """Import a receipt that has left the inbox. It is `completed` only if its turn is."""
    strand, drain = history.strand, v39_store.find_first_row("drains", "inbox_id", row["id"])
    steps = _build_steps(v39_store, turns_by_id, row, imported_counts)
    turn_ids = [drain["turn_id"] if drain else None, *(step.turn for step in steps)]
    turn = next((turns_by_id[each] for each in reversed(turn_ids) if each in turns_by_id), None)
    state = ReceiptState.TURN_FAILED
    if turn and turn.status == "completed" and row["state"] != "failed":
        state = ReceiptState.COMPLETED
    elif turn and turn.stop_requested:
        state = ReceiptState.STOPPED
    turn_id, txn.now = turn.id if turn else None, convert_timestamp(row["updated_at"])
    # Also drop a `completed` step that the turn's status contradicts.
    steps = [s for s in steps if s.state is not ReceiptState.COMPLETED or s.state is state]
    if (steps[-1].state, steps[-1].turn) != (state, turn_id):
        steps.append(Step(state, txn.now, turn_id, None, format_origin("inbox_receipts", row)))
    seq = history.get_position(drain["message_id"]) if drain else 0
    if seq:
        _, message_id = next(timeline.iter_entry_ids(txn, strand, seq, seq))
    else:
        placeholder = timeline.build_incoming_message(
            txn, (TextPart(_MISSING_TEXT_PLACEHOLDER),), timeline.RUNTIME
        )
        timeline.MESSAGES.put(txn, message_id := placeholder.id, placeholder)
    receipt = Receipt(row["id"], strand.id, message_id, steps, seq=seq)
    RECEIPTS.put(txn, receipt.id, receipt)
    if state is ReceiptState.TURN_FAILED:
        UNANSWERED.put(txn, join_key(state, strand.id, receipt.id), None)
    imported_counts["inbox_receipts"] += 1
    imported_counts["message_events"] += drain is not None
    return receipt


def _build_steps(
    v39_store: V39Store, turns_by_id: dict[str, turns.Turn], row: Row, imported_counts: Counter[str]
) -> list[Step]:
    steps = [
        Step(
            _STEP_STATES[each["state"]],
            convert_timestamp(each["occurred_at"]),
            each["turn_id"] if each["turn_id"] in turns_by_id else None,
            reconstructed_from=each["reconstructed_from"]
            or format_origin("receipt_transitions", each),
        )
        for each in v39_store.find_rows("receipt_transitions", "inbox_id", row["id"], "sequence")
    ]
    imported_counts["receipt_transitions"] += len(steps)
    if not steps or steps[0].state is not ReceiptState.ACCEPTED:
        accepted, source = (
            convert_timestamp(row["accepted_at"]),
            format_origin("inbox_receipts", row),
        )
        steps.insert(0, Step(ReceiptState.ACCEPTED, accepted, reconstructed_from=source))
    return steps
