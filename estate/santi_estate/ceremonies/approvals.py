"""An operator's review of a call before it runs. An incident is active while one is pending."""

from typing import Literal

from santi_estate.errors import ConflictError, Scope
from santi_estate.records import effects, incidents
from santi_estate.records.souls import SOULS
from santi_estate.records.strands import STRANDS, Strand, list_ancestors
from santi_estate.records.turns import TURNS, require_running_turn
from santi_estate.storage.table import Txn

PENDING = incidents.Cause("runtime.effect.approval_pending", "unauthorized")

_CONFLICT_REASONS = {
    None: "it was never held for review",
    "pending": "its turn is being stopped",
    "approved": "it is already approved",
    "denied": "it is already denied",
    "lapsed": "its turn ended before anyone decided",
}


def is_approval_required(txn: Txn, strand: Strand) -> bool:
    """Return whether `strand` or any of its ancestors has approvals enabled."""
    return any(
        SOULS.require(txn, each.soul).approvals if each.approvals is None else each.approvals
        for each in (strand, *list_ancestors(txn, strand))
    )


def request_approval(txn: Txn, effect: effects.Effect, tool: str, purpose: str = "") -> None:
    ancestors = list_ancestors(txn, STRANDS.require(txn, effect.strand))
    path = " > ".join([*(ancestor.id for ancestor in reversed(ancestors)), effect.strand])
    # Omit the arguments: alerts leave the host, and truncated arguments would mislead.
    incidents.report_incident(
        txn,
        PENDING,
        Scope("effect", effect.id),
        f"A call to {tool[:64]!r} on {path} is waiting for approval{purpose}.",
        f"santi effect query {effect.id}{incidents.REMEDY_SEPARATOR}"
        f"santi effect approve|deny {effect.id}",
        strand=effect.strand,
        turn=effect.turn,
    )


def request_escalation(txn: Txn, effect_id: str, tool: str) -> None:
    """Hold a prepared call until the operator allows it to run outside the sandbox."""
    effect = effects.EFFECTS.require(txn, effect_id)
    require_running_turn(txn, effect.turn)
    effect.approval = "pending"
    effects.save_effect(txn, effect)
    request_approval(txn, effect, tool, " to run outside the sandbox")


def approve_effect(txn: Txn, effect_id: str) -> effects.Effect:
    """Approve the call, which the turn then dispatches in call order. Idempotent."""
    effect = effects.EFFECTS.require(txn, effect_id)
    if effect.approval != "approved":
        _record_decision(txn, effect, "approved", "approve")
        effects.save_effect(txn, effect)
    return effect


def deny_effect(txn: Txn, effect_id: str, reason: str) -> effects.Effect:
    """The effect settles now. Its result waits for those of earlier calls, to keep their order."""
    effect = effects.EFFECTS.require(txn, effect_id)
    if effect.approval != "denied":
        _record_decision(txn, effect, "denied", "deny")
        effect.error = "Not run: the operator denied this call."
        if reason.strip():
            effect.error += f" Reason: {reason}"
        effects.advance_effect(txn, effect, "reject", effect.error)
    return effect


def lapse_approval(txn: Txn, effect: effects.Effect) -> None:
    """Mark an undecided approval as `lapsed` when its turn ends. The caller saves `effect`."""
    effect.approval = "lapsed"
    incidents.resolve_incident(txn, PENDING, Scope("effect", effect.id), effect.turn)


def _record_decision(
    txn: Txn, effect: effects.Effect, decision: Literal["approved", "denied"], verb: str
) -> None:
    if effect.approval != "pending" or TURNS.require(txn, effect.turn).stop_requested:
        raise ConflictError(f"Cannot {verb} {effect.id}: {_CONFLICT_REASONS[effect.approval]}.")
    effect.approval = decision
    incidents.resolve_incident(txn, PENDING, Scope("effect", effect.id), f"effect.{verb}")
