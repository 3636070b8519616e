"""Listing a caller's models, and accepting a chat completion request in one commit."""

import hashlib
from dataclasses import dataclass

import msgspec
import trio

from santi.operations import references
from santi.operations.chat import matching
from santi.operations.chat.request import (
    ChatRequest,
    History,
    HistoryMessage,
    build_history,
    check_supported_fields,
    get_response_schema,
)
from santi.runtime import Runtime
from santi.security.principal import Principal, ZonePrincipal
from santi.tools.response_schemas import validate_schema
from santi.turns.commands import MessageTooLargeError
from santi_estate.ceremonies import forks
from santi_estate.errors import ConflictError, InvalidError, NotFoundError
from santi_estate.ids import new_id
from santi_estate.records import completions, strands, timeline
from santi_estate.records.receipts import RECEIPTS, Receipt
from santi_estate.records.souls import SOULS, Soul
from santi_estate.storage.table import Txn
from santi_estate.values import TextPart


class ModelNotFoundError(NotFoundError):
    code = "model_not_found"


@dataclass(slots=True)
class _Submission:
    soul_id: str
    zone_prefix: str | None
    history: History
    response_schema: str | None
    request_digest: str
    key_digest: str | None
    is_retry: bool
    new_strand_id: str  # Used only if the request needs a new strand or a fork.
    copied_strand_id: str | None = None  # The source of the workspace of `new_strand_id`.


def list_allowed_souls(runtime: Runtime, principal: Principal) -> list[Soul]:
    with runtime.estate.read() as txn:
        return [soul for _, soul in SOULS.scan(txn) if _is_allowed(principal, soul.id)]


def require_allowed_soul(runtime: Runtime, principal: Principal, reference: str) -> Soul:
    soul_id = references.resolve_soul(runtime.estate, principal, reference)
    with runtime.estate.read() as txn:
        soul = SOULS.get(txn, soul_id)
    if soul is None or not _is_allowed(principal, soul_id):
        raise ModelNotFoundError(
            f"`model` {soul_id[:80]!r} is not a soul that this key may use. "
            "Choose one from GET /v1/models.",
            field="model",
        )
    return soul


async def accept_request(
    runtime: Runtime,
    principal: Principal,
    request: ChatRequest,
    *,
    idempotency_key: str,
    is_retry: bool,
    forwarded_ids: list[str],
) -> Receipt:
    """Return the request's durable receipt, which is the original's if the request is repeated.

    `forwarded_ids` are the values of the headers with which a front end identifies its end user.
    """
    check_supported_fields(request)
    soul_id = require_allowed_soul(runtime, principal, request.model).id
    zone_prefix = principal.zone.prefix if isinstance(principal, ZonePrincipal) else None
    history = await build_history(request, soul_id, zone_prefix or "operator", forwarded_ids)
    try:
        schema = await validate_schema(get_response_schema(request))
    except InvalidError as error:
        message = error.message.replace("`response_schema`", "`response_format`")
        raise InvalidError(message, field="response_format") from None
    submission = _Submission(
        soul_id=soul_id,
        zone_prefix=zone_prefix,
        history=history,
        response_schema=schema,
        request_digest=_compute_digest(history.digest, schema),
        key_digest=_compute_digest(zone_prefix, idempotency_key) if idempotency_key else None,
        is_retry=is_retry,
        new_strand_id=new_id("ss"),
    )
    return await _commit_submission(runtime, submission)


def _is_allowed(principal: Principal, soul_id: str) -> bool:
    if isinstance(principal, ZonePrincipal):
        return not principal.zone.souls or soul_id in principal.zone.souls
    return principal == "operator"


def _compute_digest(*values: str | None) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()


async def _commit_submission(runtime: Runtime, submission: _Submission) -> Receipt:
    """A fork's workspace is copied before the fork is stored, and removed if it is not used."""
    workspaces, new_strand_id = runtime.workspaces, submission.new_strand_id
    while True:
        outcome: Receipt | str | None = None
        try:
            if source_id := submission.copied_strand_id:
                await trio.to_thread.run_sync(workspaces.copy_strand, source_id, new_strand_id)
            outcome = await runtime.estate.commit(_store_submission, runtime, submission)
        finally:
            is_used = isinstance(outcome, Receipt) and outcome.strand == new_strand_id
            if submission.copied_strand_id and not is_used:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(workspaces.remove_strand, new_strand_id)
        if isinstance(outcome, Receipt):
            return outcome
        submission.copied_strand_id = outcome


def _store_submission(txn: Txn, runtime: Runtime, submission: _Submission) -> Receipt | str:
    """Return the receipt, or store nothing and return the strand whose workspace a fork needs."""
    if repeated := _find_repeated_receipt(txn, submission):
        return repeated
    match = matching.match_history(txn, submission.history)
    messages = submission.history.messages[match.message_count if match else 0 :]
    if match and match.can_continue:
        strand = strands.STRANDS.require(txn, match.strand_id)
    elif match and match.strand_id != submission.copied_strand_id:
        return match.strand_id
    else:
        strand = _create_strand(txn, submission, match, messages[:-1])
        messages = messages[-1:]
    parts = [part for message in messages for part in message.parts]
    try:
        receipt = runtime.turn_commands.store_message(
            txn, strand.id, parts, source=strand.label, response_schema=submission.response_schema
        )
    except MessageTooLargeError as error:
        raise InvalidError(
            f"The last of `messages` exceeds {error.limit_bytes} bytes. Shorten it.",
            field="messages",
        ) from None
    if submission.zone_prefix:
        receipt = RECEIPTS.require(txn, receipt.id)
        receipt.zone = submission.zone_prefix
        RECEIPTS.put(txn, receipt.id, receipt)
    completions.add_completion(
        txn, receipt, submission.history.digest, submission.request_digest, submission.key_digest
    )
    return receipt


def _find_repeated_receipt(txn: Txn, submission: _Submission) -> Receipt | None:
    """An idempotency key identifies its request, so the retry header applies only without one."""
    if submission.key_digest is None:
        if not submission.is_retry:
            return None
        return matching.find_retried_receipt(txn, submission.history, submission.request_digest)
    if (completion := completions.find_by_key_digest(txn, submission.key_digest)) is None:
        return None
    if completion.request_digest != submission.request_digest:
        raise ConflictError(
            "This Idempotency-Key was already used with a different request. Use a new key."
        )
    return RECEIPTS.require(txn, completion.receipt)


def _create_strand(
    txn: Txn,
    submission: _Submission,
    match: matching.HistoryMatch | None,
    imported: list[HistoryMessage],
) -> strands.Strand:
    """Create a strand, or a fork at `match`, and append `imported` to its timeline."""
    strand_id, prefix = submission.new_strand_id, submission.zone_prefix
    label = prefix and f"{prefix}openai/{strand_id}"
    if match:
        strand = forks.fork_strand(txn, match.strand_id, strand_id, match.last_seq, label)
    else:
        strand = strands.create_strand(txn, submission.soul_id, label, strand_id)
    strand.lane = prefix
    for message in txn.iterate_cooperatively(imported):
        if message.is_reply:
            text = "\n".join(part.text for part in message.parts if type(part) is TextPart)
            if text:
                reply = timeline.build_soul_message(txn, strand.soul, text, "fixed")
                timeline.append_entry(txn, strand, "", reply)
        elif message.parts:
            incoming = timeline.build_incoming_message(txn, message.parts, label)
            timeline.append_entry(txn, strand, "", incoming)
    strand.seen = strand.next - 1
    strands.save_strand(txn, strand)
    return strand
