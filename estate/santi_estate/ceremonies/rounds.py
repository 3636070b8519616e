"""The ceremonies inside a turn: a model's reply, and each of its calls from intent to result."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from santi_estate.ceremonies import approvals, open_calls, turn_completion
from santi_estate.ids import new_id
from santi_estate.lifecycle import EffectState
from santi_estate.records import effects, receipts, response_schemas, timeline, turns, usage
from santi_estate.records.strands import STRANDS, Strand, list_ancestors
from santi_estate.storage.table import Txn, join_key
from santi_estate.values import FileWrite, ImagePart, ProcessRef, Replay


class CallRequest(Struct):
    """A tool call as the model requested it."""

    provider_id: str
    tool: str
    kind: str
    arguments: str
    broken: bool


class Reply(Struct):
    text: str
    thinking: timeline.Thinking | None
    call_requests: Sequence[CallRequest]
    replay: Replay | None
    tokens: usage.Tokens
    notice: str | None = None
    rounds: Sequence[usage.Round] = ()  # The requests that `tokens` is the sum of.
    # For the final reply of a turn that has a response schema, exactly one of these is set.
    output: str | None = None
    output_errors: Sequence[str] = ()


class SpawnResult(Struct):
    """If it has neither `output` nor `error`, the call stays open until its child ends."""

    effect: str
    output: str | dict[str, Any] | None = None
    error: str | None = None


def record_reply(txn: Txn, turn_id: str, reply: Reply) -> turns.Turn:
    """Store one whole reply, its calls `prepared`. A valid final reply completes the turn."""
    turn, strand = turns.require_running_turn(txn, turn_id)
    entries: list[timeline.Entry] = [reply.thinking] if reply.thinking else []
    if reply.text and not reply.text.isspace():
        entries.append(timeline.build_soul_message(txn, strand.soul, reply.text, "fixed"))
        turn.reply = entries[-1].id
    if reply.call_requests:
        entries += _prepare_calls(txn, turn, strand, reply.call_requests)
    for entry in entries:
        timeline.append_entry(txn, strand, turn.id, entry)
    if entries and reply.replay:
        timeline.REPLAYS.put(txn, entries[0].id, reply.replay)
    if reply.notice:
        turn.notices.append(reply.notice)
    turn.rounds += 1
    _add_usage(txn, turn, strand, reply.tokens, reply.rounds)
    if reply.call_requests:
        turns.save_turn(txn, turn, strand)
    elif reply.output_errors:
        return _reject_answer(txn, turn, strand, reply.output_errors)
    else:
        if turn.output_receipt:
            assert reply.output is not None
            response_schemas.store_output(txn, turn.output_receipt, reply.output)
        turn_completion.complete_turn(txn, turn, strand)
    return turn


def record_usage(txn: Txn, turn_id: str, rounds: Sequence[usage.Round]) -> None:
    """Record requests that produced no reply on the timeline, such as a summary's.

    Stored ones are skipped: a caller cancelled during a commit cannot know if it took effect.
    """
    rounds = [each for each in rounds if not usage.ROUNDS.has(txn, join_key(turn_id, each.id))]
    turn = turns.TURNS.require(txn, turn_id)
    strand = STRANDS.require(txn, turn.strand)
    _add_usage(txn, turn, strand, sum((each.tokens for each in rounds), usage.Tokens()), rounds)
    turns.save_turn(txn, turn, strand)


def dispatch_effect(txn: Txn, effect_id: str, evidence: ProcessRef | FileWrite | None) -> None:
    """Commit this just before execution. It succeeds at most once, and never after a stop."""
    effect = effects.EFFECTS.require(txn, effect_id)
    turns.require_running_turn(txn, effect.turn)
    assert effect.approval in (None, "approved")
    if isinstance(evidence, FileWrite):
        effect.file_write = evidence
    else:
        effect.process = evidence
    effects.advance_effect(txn, effect, "dispatch")


def record_result(
    txn: Txn,
    effect_id: str,
    *,
    output: str | dict[str, Any] | None = None,
    error: str | None = None,
    notices: Sequence[str] = (),
    images: Sequence[ImagePart] = (),
) -> None:
    """Store a call's result. A captured outcome is kept even if the turn is being stopped."""
    effect = effects.EFFECTS.require(txn, effect_id)
    turn = turns.TURNS.require(txn, effect.turn)
    strand = STRANDS.require(txn, turn.strand)
    turn.notices += notices
    open_calls.store_call_result(
        txn, turn, strand, effect, output=output, error=error, images=images
    )
    turns.save_turn(txn, turn, strand)


def record_spawns(txn: Txn, turn_id: str, results: Sequence[SpawnResult]) -> None:
    """Dispatch the calls that spawned a child in this transaction, and store `results`."""
    turn, strand = turns.require_running_turn(txn, turn_id)
    pairs = [(effects.EFFECTS.require(txn, each.effect), each) for each in results]
    assert all(effect.approval in (None, "approved") for effect, _ in pairs)
    effects.dispatch_effects(txn, [effect for effect, result in pairs if result.error is None])
    for effect, result in txn.iterate_cooperatively(pairs):
        if result.output is not None or result.error is not None:
            open_calls.store_call_result(
                txn, turn, strand, effect, output=result.output, error=result.error
            )
    turns.save_turn(txn, turn, strand)


def settle_file_write(txn: Txn, effect_id: str, current_hash: str) -> None:
    """Settle an interrupted write if the file has its old or its new hash."""
    write = effects.EFFECTS.require(txn, effect_id).file_write
    assert write is not None
    if current_hash == write.new_hash:
        record_result(txn, effect_id, output="Written, as verified after a server restart.")
    elif current_hash == write.old_hash:
        error = "Not written: the server restarted, and the file is unchanged. Repeat the call."
        record_result(txn, effect_id, error=error)
        effects.resolve_effect(txn, effect_id, "not_applied", "The file's hash is unchanged.")


def _reject_answer(txn: Txn, turn: turns.Turn, strand: Strand, errors: Sequence[str]) -> turns.Turn:
    """Return `errors` to the model, or fail the turn if no correction remains."""
    schema = receipts.RECEIPTS.require(txn, turn.output_receipt or "").response_schema or ""
    correction_count = turn.correction_count or 0
    if correction_count < response_schemas.MAX_CORRECTIONS:
        turn.correction_count = correction_count + 1
        correction = response_schemas.build_correction(schema, errors)
        timeline.append_notice(txn, strand, turn.id, correction)
        turns.save_turn(txn, turn, strand)
        return turn
    turns.save_turn(txn, turn, strand)
    message = (
        f"The answer did not conform to response_schema after {correction_count} corrections: "
        + "; ".join(errors)
    )
    failure = turn_completion.TurnFailedError(turn_completion.OUTPUT_INVALID, message)
    turn_completion.abort_turn(txn, turn.id, failure)
    return turns.TURNS.require(txn, turn.id)


def _prepare_calls(
    txn: Txn, turn: turns.Turn, strand: Strand, call_requests: Sequence[CallRequest]
) -> list[timeline.Call]:
    needs_approval = approvals.is_approval_required(txn, strand)
    calls, new_effects = [], []
    for call_request in call_requests:
        call = timeline.Call(
            id=new_id("call"),
            turn=turn.id,
            effect=new_id("effect"),
            tool=call_request.tool,
            arguments=call_request.arguments,
            broken=call_request.broken,
            provider_id=call_request.provider_id,
            created=txn.now,
        )
        effect = effects.Effect(
            id=call.effect,
            strand=strand.id,
            turn=turn.id,
            call=call.id,
            kind=call_request.kind,
            approval="pending" if needs_approval and not call.broken else None,
            transitions=[effects.EffectTransition(EffectState.PREPARED, txn.now)],
            created=txn.now,
            updated=txn.now,
        )
        calls.append(call)
        new_effects.append(effect)
        turn.open_calls.append(call.id)
    effects.add_effects(txn, new_effects)
    for call, effect in txn.iterate_cooperatively(zip(calls, new_effects, strict=True)):
        if effect.approval:
            approvals.request_approval(txn, effect, call.tool)
    return calls


def _add_usage(
    txn: Txn, turn: turns.Turn, strand: Strand, tokens: usage.Tokens, rounds: Sequence[usage.Round]
) -> None:
    turn.usage += tokens
    strand.usage += tokens
    ancestors = list_ancestors(txn, strand)
    for ancestor in ancestors:
        if (total := ancestor.descendant_usage + tokens) != ancestor.descendant_usage:
            ancestor.descendant_usage = total
            STRANDS.put(txn, ancestor.id, ancestor)
    root_soul = (ancestors[-1] if ancestors else strand).soul
    usage.add_usage(txn, root_soul, tokens)
    for each in rounds:
        usage.add_round(txn, root_soul, turn.id, each)
