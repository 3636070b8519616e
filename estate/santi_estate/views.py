"""Projections: records joined into the shapes that clients read."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from santi_estate.errors import Fault
from santi_estate.ids import Timestamp
from santi_estate.lifecycle import ReceiptState
from santi_estate.records import effects, turns
from santi_estate.records.effects import EFFECTS, Effect
from santi_estate.records.receipts import Receipt
from santi_estate.records.timeline import CALLS, MESSAGES, Call, Entry, Message, Result, Thinking
from santi_estate.storage.table import Txn

ENTRY_KINDS = {Message: "message", Thinking: "thinking", Call: "tool_call", Result: "tool_result"}
Output = Annotated[
    Any, Meta(description="The answer, validated against `response_schema`. Otherwise null.")
]


class Relation(Struct, gc=False):
    strand: str
    message: str
    seq: int
    created: Timestamp


class Placed(Struct, gc=False):
    """A message at its position on a timeline."""

    text: str
    relation: Relation
    message: Message


class ToolCall(Struct):
    id: str
    turn: str
    effect: str
    tool: str
    arguments: Any  # An object, or the text that the model sent instead of one.
    created: Timestamp


class Failure(Struct, gc=False):
    """A failed turn. It is derived from the turn, so it has no position and no model reads it."""

    turn: str
    code: str | None
    message: str
    incident: str | None
    provider: str | None
    model: str | None
    created: Timestamp


class TimelineEntry(Struct, omit_defaults=True):
    seq: int
    kind: Literal["message", "thinking", "tool_call", "tool_result", "failure"]
    message: Message | None = None
    thinking: Thinking | None = None
    call: ToolCall | None = None
    effect: Effect | None = None
    result: Result | None = None
    failure: Failure | None = None


class Acceptance(Struct, gc=False):
    """A receipt in brief. `inbox` repeats `inbox_id`, because stim reads that."""

    inbox_id: str
    inbox: str
    strand: str
    state: ReceiptState
    warning: Fault | None = None


class ReceiptTransition(Struct, gc=False):
    id: str
    sequence: int
    state: ReceiptState
    turn: str | None
    incident: str | None
    reconstructed_from: str | None
    occurred: Timestamp


class ReceiptStatus(Struct):
    inbox_id: str
    inbox: str
    strand: str
    state: ReceiptState
    reply: str | None
    accepted: Timestamp
    updated: Timestamp
    effects: list[Effect]
    transitions: list[ReceiptTransition]
    output: Output = None


class EffectStatus(Struct):
    effect: Effect
    receipts: list[str]
    call: ToolCall
    unconfined: bool = False


def build_positioned_message(strand: str, seq: int, message: Message) -> Placed:
    return Placed(message.text, Relation(strand, message.id, seq, message.created), message)


def find_request_message(txn: Txn, receipt: Receipt) -> Placed | None:
    if not receipt.seq:
        return None
    return build_positioned_message(
        receipt.strand, receipt.seq, MESSAGES.require(txn, receipt.message)
    )


def build_tool_call(call: Call) -> ToolCall:
    arguments = call.arguments if call.broken else msgspec.json.decode(call.arguments)
    return ToolCall(call.id, call.turn, call.effect, call.tool, arguments, call.created)


def build_timeline_entry(txn: Txn, seq: int, entry: Entry) -> TimelineEntry:
    match entry:
        case Message():
            return TimelineEntry(seq, "message", message=entry)
        case Thinking():
            return TimelineEntry(seq, "thinking", thinking=entry)
        case Call():
            effect = EFFECTS.get(txn, entry.effect)
            return TimelineEntry(seq, "tool_call", call=build_tool_call(entry), effect=effect)
        case Result():
            return TimelineEntry(seq, "tool_result", result=entry)


def build_failure(txn: Txn, turn: turns.Turn) -> Failure:
    last_model = turns.find_last_model(txn, turn)
    return Failure(
        turn=turn.id,
        code=turn.error_code,
        message=turn.error or "",
        incident=turn.incident,
        provider=last_model.provider if last_model else None,
        model=last_model.model if last_model else None,
        created=turn.finished or turn.updated,
    )


def get_entry_text(entry: Entry) -> str:
    """Return the text of `entry`, for a summary or a search."""
    match entry:
        case Message():
            return entry.text
        case Thinking():
            return entry.summary or ""
        case Call():
            return f"{entry.tool} {entry.arguments}"
        case Result():
            if entry.error is not None:
                return entry.error
            output = entry.output
            return output if isinstance(output, str) else msgspec.json.encode(output).decode()


def build_acceptance(receipt: Receipt) -> Acceptance:
    return Acceptance(receipt.id, receipt.id, receipt.strand, receipt.state)


def build_receipt_status(txn: Txn, receipt: Receipt, *, with_effects: bool = True) -> ReceiptStatus:
    steps = receipt.steps
    turn_ids = turns.list_turns_for_receipts(txn, [receipt]) if with_effects else []
    return ReceiptStatus(
        inbox_id=receipt.id,
        inbox=receipt.id,
        strand=receipt.strand,
        state=receipt.state,
        reply=get_reply_text(txn, receipt),
        output=get_output(receipt),
        accepted=steps[0].occurred,
        updated=steps[-1].occurred,
        effects=[
            effect for turn_id in turn_ids for effect in effects.list_turn_effects(txn, turn_id)
        ],
        transitions=[
            ReceiptTransition(
                id=f"rct_{sequence:04x}{receipt.id[-28:]}",
                sequence=sequence,
                state=step.state,
                turn=step.turn,
                incident=step.incident,
                reconstructed_from=step.reconstructed_from,
                occurred=step.occurred,
            )
            for sequence, step in enumerate(steps, 1)
        ],
    )


def get_output(receipt: Receipt) -> Any:
    return None if receipt.output is None else msgspec.json.decode(receipt.output)


def get_reply_text(txn: Txn, receipt: Receipt) -> str | None:
    """The final text of the turn that completed the receipt."""
    last = receipt.steps[-1]
    if last.state is not ReceiptState.COMPLETED or last.turn is None:
        return None
    message = turns.TURNS.require(txn, last.turn).reply
    return MESSAGES.require(txn, message).text if message else None


def build_effect_status(txn: Txn, effect: Effect) -> EffectStatus:
    call = build_tool_call(CALLS.require(txn, effect.call))
    return EffectStatus(
        effect, turns.list_active_receipt_ids(txn, turns.TURNS.require(txn, effect.turn)), call
    )
