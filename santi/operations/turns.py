"""Sending messages to a strand, and starting and stopping its turns."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from santi.maintenance import restore
from santi.operations import attachments, content, references, strands, zone_access
from santi.operations.fields import WaitSeconds
from santi.operations.receipts import wait_for_receipt
from santi.runtime import Runtime
from santi.security.principal import AgentPrincipal, Principal, ZonePrincipal
from santi.tools.response_schemas import validate_schema
from santi_estate import views
from santi_estate.errors import ForbiddenError
from santi_estate.ids import Timestamp
from santi_estate.records import receipts
from santi_estate.records.inbox import set_paused
from santi_estate.records.strands import STRANDS, Strand
from santi_estate.records.turns import TURNS, StopCause, Turn
from santi_estate.values import FilePart, ResponseSchema, SendPart, TextPart


class Send(Struct):
    content: Annotated[list[SendPart], Meta(min_length=1, max_length=100)]
    request: Annotated[str, Meta(min_length=1, description="An idempotency key.")] | None = None
    wait_seconds: WaitSeconds = 0
    interrupt: Annotated[bool, Meta(description="Stop the running turn first.")] = False
    response_schema: ResponseSchema | None = None


class Sent(Struct):
    strand: Strand
    receipt: views.Acceptance
    turn: Turn | None
    message: views.Placed | None  # None while it waits in the inbox.
    reply: str | None
    output: views.Output = None


class Driven(Struct):
    strand: str
    state: Literal["started", "running", "idle", "paused"]
    turn: Turn | None


class DrivenHeld(Struct):
    driven: int


class StopQuery(Struct):
    jobs: Annotated[bool, Meta(description="Also cancel the stopped strands' jobs.")] = False


class Stopped(Struct):
    turn: str | None
    accepted: bool  # False if the turn ended some other way, or nothing was working.
    cause: StopCause | None = None
    requested: Timestamp | None = None
    settled: Timestamp | None = None


async def send_message(
    runtime: Runtime, principal: Principal, strand_id: str, params: Send
) -> Sent:
    """Responds once the message is on disk, or with `wait_seconds`, once its receipt settles."""
    parts = await content.validate_parts(params.content)
    schema = await validate_schema(params.response_schema)
    source, key_namespace = None, references.build_key_namespace(principal, strand_id)
    if isinstance(principal, AgentPrincipal):
        # The server would write the file outside the agent's sandbox, and unmasked.
        if any(isinstance(each, FilePart) for each in parts):
            raise ForbiddenError("Only the operator may send a file. Send its path or its text.")
        source = f"strand:{principal.scope.strand}"
        mask = runtime.secrets.mask
        parts = [TextPart(mask(each.text)) if type(each) is TextPart else each for each in parts]
    payload = parts if schema is None else (parts, schema)
    request = (
        receipts.build_request(key_namespace, params.request, payload) if params.request else None
    )
    async with attachments.store_files(runtime, strand_id, parts, request) as message_parts:
        receipt = await runtime.turn_commands.send_message(
            strand_id,
            message_parts,
            request,
            interrupt=params.interrupt,
            source=source,
            response_schema=schema,
        )
    receipt = await wait_for_receipt(runtime, receipt.id, params.wait_seconds)
    with runtime.estate.read() as txn:
        strand = STRANDS.require(txn, strand_id)
        turn_id = receipt.steps[-1].turn or strand.turn
        return Sent(
            strand=strand,
            receipt=views.build_acceptance(receipt),
            turn=TURNS.require(txn, turn_id) if turn_id else None,
            message=views.find_request_message(txn, receipt),
            reply=views.get_reply_text(txn, receipt),
            output=views.get_output(receipt),
        )


async def drive_strand(runtime: Runtime, principal: Principal, strand_id: str) -> Driven:
    """Start a turn on what is pending, and retry the strand's failed receipts."""
    if started := await runtime.estate.commit(runtime.turn_commands.drive_strand, strand_id):
        return Driven(strand_id, "started", started)
    strand = strands.require_strand(runtime, strand_id)
    if strand.turn is None:
        return Driven(strand_id, "paused" if strand.paused else "idle", None)
    turn = await get_turn(runtime, principal, strand.turn)
    return Driven(strand_id, "paused" if turn.waiting else "running", turn)


async def drive_held(runtime: Runtime, principal: Principal) -> DrivenHeld:
    """Drive every strand that is held after a restore or a host crash."""
    return DrivenHeld(await restore.drive_held_strands(runtime.estate, runtime.turn_commands))


async def pause_strand(runtime: Runtime, principal: Principal, strand_id: str) -> strands.OneStrand:
    """Start no turn on the strand until it is resumed. A running turn continues. Idempotent."""
    return strands.OneStrand(await runtime.estate.commit(set_paused, strand_id, True))


async def resume_strand(
    runtime: Runtime, principal: Principal, strand_id: str
) -> strands.OneStrand:
    """End a pause, and start a turn on what is pending. Idempotent."""
    return strands.OneStrand(await runtime.estate.commit(set_paused, strand_id, False))


async def stop_strand(
    runtime: Runtime, principal: Principal, strand_id: str, query: StopQuery
) -> Stopped:
    """Stop the strand and all its descendants. If it is idle, `turn` may be a descendant's."""
    if isinstance(principal, ZonePrincipal):
        zone_access.require_strand(runtime, principal, strand_id)
        if query.jobs:
            raise ForbiddenError("Only the operator cancels jobs. Omit `jobs`.", field="jobs")
    cause = _get_stop_cause(principal)
    stop = await runtime.turn_commands.stop_strand(strand_id, cause, cancel_jobs=query.jobs)
    if stop.stopping_turns:
        return _describe_stop(runtime.estate.read_record(TURNS, stop.stopping_turns[0].id))
    if stop.requested:  # Its children were queued, paused or held, and so had no turn.
        return Stopped(None, True, cause, stop.requested, stop.requested)
    return Stopped(None, accepted=False)


async def stop_turn(runtime: Runtime, principal: Principal, turn_id: str) -> Stopped:
    """Responds once the stop is on disk and the turn has settled. Idempotent."""
    if isinstance(principal, ZonePrincipal):
        zone_access.require_turn(runtime, principal, turn_id)
    turn = await runtime.turn_commands.stop_turn(turn_id, _get_stop_cause(principal))
    return _describe_stop(turn)


async def get_turn(runtime: Runtime, principal: Principal, turn_id: str) -> Turn:
    return runtime.estate.read_record(TURNS, turn_id)


def _get_stop_cause(principal: Principal) -> StopCause:
    return "zone" if isinstance(principal, ZonePrincipal) else "operator"


def _describe_stop(turn: Turn) -> Stopped:
    if turn.stop_requested is None:
        return Stopped(turn.id, accepted=False)
    return Stopped(turn.id, True, turn.stop_cause or "operator", turn.stop_requested, turn.finished)
